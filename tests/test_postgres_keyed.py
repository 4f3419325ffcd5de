"""What only a keyed table in Postgres has: constraints, its own equality, and the side table."""

import subprocess
from pathlib import Path

import pytest

from testbed import unique
from testbed.feed import consume, deliver, feed, reasons, trouble

BY_REV = {"key": ["id"], "version": "rev", "delete_when": "op = 'D'"}


class Database:
    """A schema of the test's own, with the consumer's table `t`."""

    def __init__(self, postgres):
        self.postgres, self.schema = postgres, unique()

    def sql(self, text):
        rows = self.postgres.query(text.format(t=f"{self.schema}.t", s=self.schema))
        return [tuple(row.values()) for row in rows]

    def aim(self, node, keys, url=None, name="t", **options):
        connections = {"db": {"type": "postgres", "url": url or self.postgres.url}}
        target = {"address": f"db:{self.schema}.{name}"} | keys
        consume(node, target, connections=connections, **options)

    def new_user(self):
        self.sql("CREATE ROLE {s} LOGIN PASSWORD 'dummy'; GRANT USAGE ON SCHEMA {s} TO {s}")
        return f"postgres://{self.schema}:dummy@{self.postgres.url.partition('@')[2]}"


@pytest.fixture
def db(postgres):
    database = Database(postgres)
    database.sql("CREATE SCHEMA {s}")
    yield database
    # A session's temporary tables are its user's.
    database.sql(
        "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE usename = '{s}'"
    )
    database.sql("DROP SCHEMA {s} CASCADE; DROP ROLE IF EXISTS {s}")


def change(key, rev, op="U", **more):
    return {"id": key, "rev": rev, "op": op} | more


def test_partial_rows_and_deletes_need_no_value_for_a_required_column(forebay, db):
    db.sql("CREATE TABLE {t} (id int PRIMARY KEY, name text NOT NULL, n int NOT NULL DEFAULT 7)")
    db.sql("INSERT INTO {t} VALUES (1, 'one', 1), (2, 'two', 2), (3, 'three', 3)")
    db.aim(forebay, BY_REV | {"partial": True})
    updates = [change(1, 1, n=10), change(2, 1, name="zwei"), change(3, 1, "D")]
    deliver(forebay, [*updates, change(4, 1, name="four"), change(5, 1, n=5)])
    rows = db.sql("SELECT id, name, n FROM {t} ORDER BY id")
    assert rows == [(1, "one", 10), (2, "zwei", 2), (4, "four", 7)]
    assert ["`name`" in it for it in reasons(forebay)] == [True]


def test_a_refused_row_names_its_column_and_leaves_no_version(forebay, db):
    db.sql("CREATE TYPE {s}.mood AS ENUM ('glad')")
    db.sql("CREATE TABLE {t} (id int PRIMARY KEY, rev int CHECK (rev < 9), mood {s}.mood)")
    db.aim(forebay, BY_REV)
    deliver(forebay, [change(1, 9), change(1, 2), change(2, 8, mood="sad")])
    assert deliver(forebay, [change(2, 1)])["stale"] == 0
    assert db.sql("SELECT id, rev FROM {t} ORDER BY id") == [(1, 2), (2, 1)]
    check, mood = reasons(forebay)
    assert "t_rev_check" in check
    assert "column `mood`" in mood


def test_deletes_and_upserts_meet_constraints_in_their_own_order(forebay, db):
    db.sql(
        "CREATE TABLE {t} (id int PRIMARY KEY, mail text UNIQUE,"
        " parent int REFERENCES {t} ON DELETE CASCADE);"
        "INSERT INTO {t} VALUES (1, 'a', NULL), (2, 'b', 1), (3, 'c', 2)"
    )
    db.aim(forebay, BY_REV)
    adopted = [change(2, 1, mail="b", parent=None), change(1, 1, "D")]
    swapped = [change(2, 2, mail="x"), change(4, 1, mail="b"), change(2, 3, mail="a")]
    assert deliver(forebay, adopted + swapped)["dead_letters"] == 0
    assert db.sql("SELECT id, mail FROM {t} ORDER BY id") == [(2, "a"), (3, "c"), (4, "b")]


@pytest.mark.parametrize(
    ("kind", "one", "other"),
    [
        ("uuid", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"),
        ("inet", "10.0.0.1", "10.0.0.1/32"),
        ("text COLLATE {s}.loose", "ann", "Ann"),
    ],
    ids=["uuid", "inet", "collation"],
)
def test_two_spellings_of_a_key_are_one_row(forebay, db, kind, one, other):
    db.sql(
        "CREATE COLLATION {s}.loose (provider = icu, locale = 'und-u-ks-level2',"
        f" deterministic = false); CREATE TABLE {{t}} (id {kind} PRIMARY KEY, a int, b int)"
    )
    db.aim(forebay, BY_REV | {"partial": True})
    lane = deliver(forebay, [change(one, 1, a=1), change(other, 3, b=3), change(one, 2, b=2)])
    assert (lane["stale"], lane["dead_letters"]) == (1, 0)
    assert db.sql("SELECT a, b FROM {t}") == [(1, 3)]


def test_a_batch_of_deletes_makes_no_table(forebay, db):
    db.aim(forebay, BY_REV)
    assert deliver(forebay, [change(1, 1, "D", why="gone")])["delivered"] == 1
    assert db.sql("SELECT to_regclass('{t}')") == [(None,)]


@pytest.mark.parametrize(
    "statement",
    ["DROP TABLE {t}", "DROP TABLE {t}; CREATE TABLE {t} (id int UNIQUE)", "TRUNCATE {t}"],
    ids=["dropped", "made again", "emptied"],
)
def test_a_table_that_starts_afresh_inherits_no_version(new_forebay, db, statement):
    for node, rev in [(new_forebay(), 5), (new_forebay(), 1)]:
        db.aim(node, BY_REV)
        deliver(node, [change(1, rev)])
        assert db.sql("SELECT rev FROM {t}") == [(rev,)]
        db.sql(statement)


def test_versions_outlast_a_restore_and_a_wider_key(forebay, postgres, db):
    db.aim(forebay, BY_REV)
    deliver(forebay, [change(1, 5), change(2, 5, "D")])
    psql = Path(postgres.settings["PSQL"])
    dump = subprocess.check_output([psql.with_name("pg_dump"), "-n", db.schema, postgres.url])
    db.sql("DROP SCHEMA {s} CASCADE")
    subprocess.run([psql, "-Xq", "-vON_ERROR_STOP=1", postgres.url], input=dump, check=True)
    deliver(forebay, [change(3, 5)])
    assert deliver(forebay, [change("A7", 1), change(1, 4), change(2, 4)])["stale"] == 2
    assert db.sql("SELECT id, rev FROM {t} ORDER BY id") == [("1", 5), ("3", 5), ("A7", 1)]


def test_versions_are_merged_bit_by_bit_and_none_is_lost(forebay, db):
    db.aim(forebay, BY_REV, batch={"messages": 1000, "ttl": "1s"})
    # The older change of a key comes 5,000 messages late, while merges are under way.
    pairs = [(change(key, 2), change(key - 2500, 1)) for key in range(12_000)]
    changes = [it for pair in pairs for it in pair if it["id"] >= 0]
    assert deliver(forebay, changes)["stale"] == 9500
    assert deliver(forebay, [change(key, 1) for key in range(12_000)])["stale"] == 21_500
    assert db.sql("SELECT rev, count(*) FROM {t} GROUP BY 1") == [(2, 12_000)]
    ((runs,),) = db.sql("SELECT count(DISTINCT run) FROM {s}._forebay_versions")
    assert runs < 12


def test_two_nodes_share_routed_tables_through_a_pooler(new_forebay, pgbouncer):
    db = Database(pgbouncer)
    db.sql("CREATE SCHEMA {s}")
    nodes = [new_forebay(), new_forebay()]
    for first, node in enumerate(nodes):
        db.aim(node, BY_REV, pgbouncer.url, "{kind}", batch={"messages": 60, "ttl": "50ms"})
        revs = range(first, 20, 2)
        feed(node, [change(n, rev, kind="abc"[n % 3]) for rev in revs for n in range(60)])
    for node in nodes:
        node.start()
    for node in nodes:
        node.wait_for("c", delivered=600)
    for name in "abc":
        assert db.sql(f"SELECT rev, count(*) FROM {{s}}.{name} GROUP BY 1") == [(19, 20)]


def test_a_user_who_may_not_make_the_side_table_is_told_how_to_go_on(forebay, db):
    db.aim(forebay, {})
    deliver(forebay, [change(1, 1)])
    db.aim(forebay, BY_REV, db.new_user())
    db.sql("ALTER TABLE {t} ADD UNIQUE (id); GRANT ALL ON ALL TABLES IN SCHEMA {s} TO {s}")
    assert "_forebay_versions" in forebay.cli("check", "--connect", expect=1).stdout
    feed(forebay, [change(1, 2)])
    forebay.start()
    advice = trouble(forebay, "_forebay_versions")["error"]["message"]
    create = advice.partition("run `")[2].partition("`")[0]
    db.sql(create + "; GRANT SELECT, INSERT, UPDATE, DELETE ON {s}._forebay_versions TO {s}")
    forebay.wait_for("c", delivered=2, dead_letters=0)
    assert db.sql("SELECT id, rev FROM {t}") == [(1, 2)]


def test_a_delete_that_no_policy_allows_pauses_the_lane(forebay, db):
    db.aim(forebay, BY_REV, db.new_user())
    db.sql(
        "CREATE TABLE {t} (id int PRIMARY KEY); INSERT INTO {t} VALUES (1);"
        "GRANT ALL ON {t} TO {s}; GRANT CREATE ON SCHEMA {s} TO {s};"
        "ALTER TABLE {t} ENABLE ROW LEVEL SECURITY; CREATE POLICY r ON {t} FOR SELECT USING (true)"
    )
    feed(forebay, [change(1, 1, "D")])
    forebay.start()
    trouble(forebay, "DELETE")
    db.sql("CREATE POLICY d ON {t} FOR DELETE USING (true)")
    forebay.wait_for("c", delivered=1)
    assert db.sql("SELECT id FROM {t}") == []
