"""Adapters for model servers, and all that a `Model` of one's own needs."""

from teamtape.models.azure import AzureOpenAI
from teamtape.models.base import Model, Prices
from teamtape.models.openai_chat import OpenAIChat
from teamtape.models.openai_responses import OpenAIResponses
from teamtape.models.providers import Claude, Gemini, ProviderModel
from teamtape.schema.chat import ModelReply, ModelRequest, Text, ToolCall, ToolSpec, Usage

__all__ = ["AzureOpenAI", "Claude", "Gemini", "Model", "OpenAIChat", "OpenAIResponses", "Prices", "ProviderModel"]
__all__ += ["ModelReply", "ModelRequest", "Text", "ToolCall", "ToolSpec", "Usage"]
