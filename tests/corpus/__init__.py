"""Losses from real recipes, each in a right and a wrong form, to score our checks on."""

from corpus import language, policies, trimmed, unseen, vision
from corpus.recipe import RECIPES

__all__ = ["RECIPES", "language", "policies", "trimmed", "unseen", "vision"]
