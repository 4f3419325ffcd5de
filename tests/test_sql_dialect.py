"""Random expressions give the values that DuckDB gives, and fail where it fails."""

import json
import math
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pytest

from testbed.feed import consume, deliver

COLUMNS = {
    "i": ("bigint", [0, 1, -1, 7, -12, 1000, 2**53 + 1, 2**62]),
    "j": ("bigint", [0, 2, -3, 7, 100]),
    "x": ("double", [0.5, -2.25, 19.99, 1000.125, 7.0]),
    "s": ("string", ["", "a", "Ab c", " é1 ", "a-b-c", "12", "a%"]),
    "b": ("boolean", [True, False]),
    "l": ("array<bigint>", [[1], [3, 1, 2], [7, 7]]),
    "t": (
        "string",
        ["2025-03-30T02:30:00Z", "1999-12-31T23:59:59.5Z", "2024-02-29T12:00:00+05:00"],
    ),
}
# By the type that each gives. A capital letter is an expression of that type.
FORMS = {
    "I": "i; j; 3; -2; (I + I); (I - I); (I * I); (- I); abs(I); (I % nullif(I, 0)); "
    "(I // nullif(I, 0)); greatest(I, I); least(I, I); cast(length(S) as bigint); l[1]; l[-1]; "
    "cast(strpos(S, 'b') as bigint); cast(array_length(l) as bigint); r.n; "
    "cast(extract(year from T) as bigint); cast(date_part('hour', T) as bigint)",
    "X": "x; 2e0; (X + X); (X * 1.5); (X - I); (I / nullif(I, 0)); (X / nullif(X, 0)); floor(X); "
    "ceil(X); abs(X); round(X, 1); cast(I as double)",
    "D": "1.19; (j * 0.25); (D + D); (D - j); (D * 1.5); cast(j as decimal(9,2))",
    "S": "s; 'b'; lower(S); upper(S); trim(S); (S || S); concat(S, S); substr(S, 2, 2); "
    "left(S, 2); replace(S, 'a', 'xy'); reverse(S); split_part(s, '-', 2); cast(I as varchar); "
    "lpad(S, 4, '0'); "
    "regexp_replace(S, '[a-c]+', '_'); coalesce(s, 'none'); nullif(S, 'a'); "
    "case when j > 2 then s else 'low' end",
    "B": "b; (I < I); (I = I); (j >= X); (X <= X); (D > j); (D = D); (S < S); (S <> S); (not B); "
    "(I is null); (b and j > 0); (b or s = 'a'); (j between -3 and 7); (I in (0, 7, -1)); "
    "(s not in ('a', '')); (S like 'a%'); (S ilike '%B%'); (I is distinct from I); "
    "starts_with(S, 'a'); array_has(l, 7); (T < T); (T >= timestamp '2024-01-01 00:00:00')",
    "T": "cast(t as timestamp); date_trunc('day', T); date_trunc('month', T); "
    "(T + interval '1 month'); (T - interval '36 hours')",
}


def expression(rng, kind, depth):
    forms = FORMS[kind].split("; ")
    if depth == 0:
        forms = [
            form for form in forms if not any(letter in form for letter in FORMS if form[0] != "'")
        ]
    form = rng.choice(forms)
    pieces = form.split("'")
    pieces[::2] = [
        "".join(expression(rng, it, depth - 1) if it in FORMS else it for it in piece)
        for piece in pieces[::2]
    ]
    return "'".join(pieces)


def is_same(found, expected):
    if isinstance(expected, datetime | date):
        return datetime.fromisoformat(found) == expected.astimezone(UTC)
    if isinstance(expected, float | Decimal):
        return found is not None and math.isclose(found, expected, rel_tol=1e-12, abs_tol=1e-12)
    return found == expected and isinstance(found, bool) == isinstance(expected, bool)


@pytest.mark.parametrize(("seed", "is_declared"), [(1, True), (2, False)])
def test_expressions_agree_with_duckdb(forebay, seed, is_declared):
    rng = random.Random(seed)
    rows = [
        {"id": n, "r": {"n": n % 4}}
        | {name: rng.choice([*values, *values, None]) for name, (_, values) in COLUMNS.items()}
        for n in range(30)
    ]
    expressions = [
        expression(rng, rng.choice("IIXDSSBBBT"), rng.choice([1, 2, 3])) for _ in range(150)
    ]
    expressions += ["i * j", "i + i", "-i - i - i"]
    kinds = {"id": "int", "r": "struct<n:bigint>"} | {name: it[0] for name, it in COLUMNS.items()}
    schema = {"columns": [{"name": name, "type": kind} for name, kind in kinds.items()]}
    targets = [
        {"address": f"file:out/{number}", "select": ["id", f"{text} as v"]}
        for number, text in enumerate(expressions)
    ]
    consume(forebay, *targets, **({"schema": schema} if is_declared else {}))
    deliver(forebay, rows)

    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute("SET TimeZone = 'UTC'")
    columns = kinds | {"r": "struct(n bigint)", "l": "bigint[]"}
    database.read_json(str(forebay.dir / "in.jsonl"), columns=columns).to_table("sent")
    differences, failures = [], 0
    for number, text in enumerate(expressions):
        path = forebay.dir / f"out/{number}"
        lines = path.read_text().splitlines() if path.exists() else []
        found = {row["id"]: row.get("v") for row in map(json.loads, lines)}
        # Here `timestamp` is an instant.
        theirs = text.replace("timestamp", "timestamptz")
        for row in rows:
            try:
                query = f"SELECT {theirs} FROM sent WHERE id = {row['id']}"
                [(expected,)] = database.execute(query).fetchall()
                agrees = row["id"] in found and is_same(found[row["id"]], expected)
            except duckdb.OutOfRangeException:
                expected, agrees, failures = "an error", row["id"] not in found, failures + 1
            if not agrees:
                differences.append((text, row, found.get(row["id"], "an error"), expected))
                break
    assert differences == []
    assert failures > 0
