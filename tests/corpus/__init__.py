"""Losses from real recipes, each in a right and a wrong form, to score `check_loss` on."""

from corpus import language, policies, trimmed, vision
from corpus.recipe import RECIPES

__all__ = ["RECIPES", "language", "policies", "trimmed", "vision"]
