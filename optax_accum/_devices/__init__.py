"""What concerns several devices. A mesh enters, and placed or reduced arrays leave.

| file | job |
| --- | --- |
| `array_types.py` | What an array's type says about devices, and making two such types match |
| `collectives.py` | All-reduces and all-gathers, which do nothing if there are no axes |
| `placement.py` | `shard_parameters`, and reading a `PartitionSpec` |
| `host_memory.py` | Moving arrays between a device and `pinned_host` memory |
"""
