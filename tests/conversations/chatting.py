"""What the tests of conversations share."""

from teamtape import ModelError


def lines(request):
    """The request after its system prompt, as short strings."""
    return [message.content or f"call {message.tool_calls[0].name}" for message in request.messages[1:]]


def echo(request):
    return f"About {request.messages[-1].content}"


def tokens(request):
    """As a server might count them."""
    sizes = (
        len(each.content or "") + sum(len(call.arguments) for call in each.tool_calls) for each in request.messages
    )
    return sum(sizes) // 4


def limited(script, most):
    """A model with a context of so many tokens."""
    return lambda request: ModelError("too long", "context") if tokens(request) > most else script(request)
