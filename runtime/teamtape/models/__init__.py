"""Adapters for model servers."""

from teamtape.models.azure import AzureOpenAI
from teamtape.models.base import Model, Prices
from teamtape.models.openai_chat import OpenAIChat
from teamtape.models.openai_responses import OpenAIResponses

__all__ = ["AzureOpenAI", "Model", "OpenAIChat", "OpenAIResponses", "Prices"]
