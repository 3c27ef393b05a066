import json
import logging

from moorage_cli.servers.logs import JsonLines


def test_an_event_with_a_traceback_is_still_one_line():
    error = ValueError("two\nlines")
    fields = {"msg": "%s failed", "args": ("Submit",), "exc_info": (ValueError, error, None), "uid": "u1"}
    line = JsonLines().format(logging.makeLogRecord({**fields, "levelname": "ERROR"}))
    event = json.loads(line)
    assert "\n" not in line
    assert (event["level"], event["message"], event["uid"]) == ("error", "Submit failed", "u1")
    assert "two\nlines" in event["exception"]


def test_a_name_cannot_forge_a_field_or_a_line():
    name = 'odd%s", "level": "error"}\n{"message": "'
    line = JsonLines().format(logging.makeLogRecord({"msg": "%s", "args": (name,), "levelname": "INFO", "uid": name}))
    [event] = map(json.loads, line.splitlines())
    assert (event["level"], event["message"], event["uid"]) == ("info", name, name)
