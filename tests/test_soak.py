"""The soak's verdicts can fail. The soak itself is too long for this suite: see scripts/soak."""

from soak.flows import Flow, Windows
from soak.sources import Source, text_of

SOURCE = Source({}, True, len, sent=25)


def test_a_row_that_is_lost_changed_strange_or_repeated_fails_its_lane():
    def passes(rows, exactly_once=True):
        return Flow("c", SOURCE, []).compare("lane", exactly_once, rows).passed

    rows = [{"id": n, "text": text_of(n)} for n in range(26)]
    assert passes(rows[:25]) and passes(rows[:25] * 2, exactly_once=False)
    assert not passes(rows[:25] * 2)
    for wrong in [rows[:24], rows, [{"id": 0, "text": ""}, *rows[1:25]]]:
        assert not passes(wrong, exactly_once=False)


def test_a_window_that_counted_a_row_twice_fails_its_lane():
    def passes(messages):
        first = {"newest": 9, "messages": 10, "total": 45}
        second = {"newest": 19, "messages": messages, "total": 190}
        return Windows("c", SOURCE, []).compare("lane", True, [first, second]).passed

    assert passes(20) and not passes(21)
