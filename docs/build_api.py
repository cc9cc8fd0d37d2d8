"""Writes api.md from the docstrings. Run `make api`."""

import importlib
import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

MODULES = (
    "optax_accum",
    "optax_accum.checkpoint",
    "optax_accum.history",
    "optax_accum.linen",
    "optax_accum.nnx",
)
PAGE = pathlib.Path(__file__).with_name("api.md")


def public_objects() -> Iterator[tuple[str, str, Any]]:
    """Each public function, class and documented member, with its module and its name."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            item = getattr(module, name)
            yield module.__name__, name, item
            for member in vars(item) if inspect.isclass(item) else ():
                value = getattr(item, member, None)
                own = getattr(getattr(value, "fget", value), "__module__", "") or ""
                is_code = inspect.isroutine(value) or isinstance(value, property)
                if is_code and own.startswith("optax_accum") and not member.startswith("_"):
                    yield module.__name__, f"{name}.{member}", value


def signature(item: Any) -> str:
    """The parameters and their defaults, without annotations."""
    if isinstance(item, property) or (inspect.isclass(item) and issubclass(item, int)):
        return ""
    parameters = inspect.signature(item).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    text = re.sub(r"dtype\('(\w+)'\)", r"jnp.\1", str(inspect.Signature(plain)))
    return re.sub(r"LossScaleConfig\(.*?\)", "LossScaleConfig()", text)


def markdown(docstring: str) -> str:
    text, *sections = re.split(r"^(\w+):\n", docstring, flags=re.MULTILINE)
    for title, body in zip(sections[::2], sections[1::2]):
        body = textwrap.dedent(body).strip()
        if title == "Example":
            text += f"```pycon\n{body}\n```\n\n"
        else:
            items = re.sub(r"^(\*{0,2}\w+): ", r"- `\1`: ", body, flags=re.MULTILINE)
            text += f"**{title}**\n\n{items}\n\n"
    return text.strip()


def render() -> str:
    parts, last = ["# API\n\n`make api` writes this page from the docstrings."], None
    for module, name, item in public_objects():
        if module != last:
            parts.append(f"## {module}")
        last = module
        call = textwrap.fill(name + signature(item), 96, subsequent_indent="    ")
        heading = "####" if "." in name else "###"
        parts += [
            f"{heading} {name}",
            f"```text\n{call}\n```",
            markdown(inspect.getdoc(item) or ""),
        ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
