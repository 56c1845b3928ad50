"""What looks like a fault in the data and is none, and what is one."""

from tests.support import tiny


def test_a_column_of_numbers_is_no_verdict(inspect, tmp_path):
    records = [{"question": "cat", "answer": word, "correct": index} for index, word in enumerate(tiny.WORDS[:3])]
    assert len(inspect(tiny.write_jsonl(tmp_path / "a.jsonl", records))) == 3


def test_a_stop_token_inside_an_answer_is_counted(inspect, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(3) + [{"question": "a", "answer": "b<|im_end|>c d e f"}])
    inspect(path)
    assert "warning: 1 trained stop token(s) stand inside an answer" in inspect.said
    inspect(path, assistant_only_loss="false")
    assert "inside an answer" not in inspect.said
