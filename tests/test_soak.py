"""The soak's verdicts can fail. The soak itself is too long for this suite: see scripts/soak."""

import hmac

from soak.flows import Flow, Keyed, Shaped, Windows
from soak.sources import Source, is_bad, text_of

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


def test_a_row_that_is_not_masked_or_not_filtered_fails_its_lane():
    def passes(rows):
        return Shaped("c", SOURCE, []).compare("lane", True, rows).passed

    def masked(n):
        text = hmac.digest(Shaped.KEY.encode(), text_of(n).encode(), "sha256").hex()
        return {"id": n, "text": text}

    rows = [masked(n) for n in range(25) if n % 3]
    assert passes(rows)
    assert not passes([masked(0), *rows])
    assert not passes([{"id": 1, "text": text_of(1)}, *rows[1:]])


def test_a_key_at_an_older_value_fails_its_lane():
    def passes(numbers):
        rows = [{"k": n % Keyed.KEYS, "id": n, "text": text_of(n)} for n in numbers]
        flow = Keyed("c", Source({}, True, len, sent=Keyed.KEYS + 1), [])
        return flow.compare("lane", True, rows).passed

    others = [n for n in range(1, Keyed.KEYS) if not is_bad(n)]
    assert passes([*others, Keyed.KEYS]) and not passes([*others, 0])
