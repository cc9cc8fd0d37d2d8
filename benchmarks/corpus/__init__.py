"""Losses from real recipes, each in a right and a wrong form, to score `check_loss` on."""

from benchmarks.corpus import language, policies, trimmed, vision
from benchmarks.corpus.recipe import RECIPES

__all__ = ["RECIPES", "language", "policies", "trimmed", "vision"]
