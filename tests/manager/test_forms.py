"""A form saves what was entered, and loses nothing that was there."""

import subprocess

from playwright.sync_api import expect

STOPPED = {"from": "file:files/in", "to": ["changelog:files/lake"], "enabled": False}


def edit(manager, text="", **keys):
    manager.start(text, consumers={"orders": STOPPED | keys})
    manager.open("/consumers/orders/edit", "Edit orders")


def save(manager):
    manager.press("Save")
    manager.expect_heading("orders")
    return manager.saved()["consumers"]["orders"]


def test_a_save_keeps_comments_references_long_integers_and_keys_with_no_field(manager):
    manager.forebay.env["LAKE"] = "changelog:elsewhere"
    keys = {
        "to": [{"env": "LAKE"}],
        "dedup": {"header": "id", "max_ids": 77},
        "spool": {"max_size": 9007199254740993},
    }
    edit(manager, "# Ask Operations first.\n", **keys)
    expect(manager.field("Target")).not_to_be_editable()
    manager.sees("changed in the config file only")
    manager.tab("Advanced")
    expect(manager.field("Largest size")).to_have_value("9007199254740993")
    manager.field("Batch TTL").fill("5s")
    assert save(manager) == STOPPED | keys | {"batch": {"ttl": "5s"}}
    assert "# Ask Operations first." in (manager.forebay.dir / "forebay.toml").read_text()


def test_an_error_brings_its_field_forward_and_keeps_what_was_typed(manager):
    edit(manager)
    manager.tab("Advanced")
    manager.field("Batch messages").fill("100")
    manager.field("Batch TTL").fill("soon")
    manager.tab("Basics")
    manager.press("Save")
    expect(manager.field("Batch TTL")).to_be_focused()
    expect(manager.field("Batch TTL")).to_have_attribute("aria-invalid", "true")
    expect(manager.field("Batch TTL")).to_have_value("soon")
    expect(manager.field("Batch messages")).to_have_value("100")
    assert manager.saved()["consumers"]["orders"] == STOPPED


def test_an_edit_made_meanwhile_is_explained_and_not_overwritten(manager):
    edit(manager)
    manager.choose("Message")
    config = manager.forebay.dir / "forebay.toml"
    config.write_text(config.read_text().replace("files/lake", "files/theirs"))
    manager.press("Save")
    manager.sees("The file has changed")
    assert "mode" not in manager.saved()["consumers"]["orders"]

    manager.press("Discard mine and load theirs")
    expect(manager.field("Target folder")).to_have_value("files/theirs")
    manager.choose("Message")
    config.write_text(config.read_text() + "\n# An edit elsewhere is no conflict.\n")
    assert save(manager) == STOPPED | {"to": ["changelog:files/theirs"], "mode": "message"}


def test_a_read_only_file_is_explained(manager):
    edit(manager)
    (manager.forebay.dir / "forebay.toml").chmod(0o444)
    manager.page.reload()
    manager.sees("The config file is read-only")
    expect(manager.button("Save")).to_be_disabled()


def test_options_that_a_new_mode_has_no_use_for_are_not_saved(manager):
    edit(manager, mode="payload", format="xml", rows="/a/b", metadata=["key"])
    manager.choose("Passthrough")
    expect(manager.page.get_by_role("tab")).to_have_text(["Basics", "Advanced"])
    assert save(manager) == STOPPED | {"mode": "passthrough"}


def test_schema_watermark_window_engine_and_pgp_are_saved(manager, tmp_path):
    gpg = ["gpg", "--batch", "--homedir", tmp_path, "--passphrase", ""]
    try:
        subprocess.run([*gpg, "--quick-generate-key", "ops", "future-default"], check=True)
        key = subprocess.run([*gpg, "--export", "--armor"], check=True, capture_output=True).stdout
    finally:
        subprocess.run(["gpgconf", "--homedir", tmp_path, "--kill", "gpg-agent"], check=True)
    manager.forebay.write("files/ops.asc", key)
    edit(manager, '[connections.cluster]\ntype = "spark"\nmaster = "local[1]"\n', mode="payload")
    manager.field("Sample message").fill(
        "<log><hit><at>2025-03-01T10:00:00Z</at></hit><hit><at>2025-03-01T11:00:00Z</at></hit></log>"
    )
    manager.press("Parse sample")
    manager.press("A row for each hit ×2")
    manager.sees("2 rows")
    manager.page.get_by_text("PGP encryption").click()
    manager.field("PGP recipients").fill("files/ops.asc")

    manager.tab("Schema")
    manager.choose("Built-in")
    manager.field("Column 1 type").fill("timestamp")
    manager.tab("Windows")
    manager.choose("Event time")
    manager.field("Time column").fill("at")
    manager.field("Delay").fill("10m")
    manager.choose("Fixed or sliding")
    manager.field("Size").fill("1h")
    expect(manager.field("Run on").locator("option").last).to_have_text("cluster")
    assert save(manager) == STOPPED | {
        "to": [{"address": "changelog:files/lake", "pgp": {"recipients": ["files/ops.asc"]}}],
        "mode": "payload",
        "format": "xml",
        "rows": "/log/hit",
        "schema": {"columns": [{"name": "at", "type": "timestamp"}]},
        "watermark": {"time": "event", "column": "at", "delay": "10m"},
        "window": {"size": "1h", "aggregate": {"rows": "count(*)"}},
    }
