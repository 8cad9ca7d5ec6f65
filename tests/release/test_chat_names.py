from teamtape.schema import chat


def test_every_released_name_is_still_in_schema_chat():
    released = "Role Text Image Part ToolCall Message ToolSpec Usage ModelRequest ModelReply History Window"
    assert [name for name in released.split() if not hasattr(chat, name)] == []
    assert chat.History == tuple[tuple[chat.Message, ...], ...]
    assert chat.Window(runs=2, tokens=100).runs == 2
