//! CSV files.

use forebay_core::settings::Settings;
use forebay_rows::{RowSpec, Schemas};
use serde_json::json;

use super::*;

fn fixture(max_bytes: usize) -> Fixture {
    let keys = Settings::from_json(json!({"mode": "payload", "format": "csv"}));
    let mut fixture = Fixture::with_limits(max_bytes, max_bytes);
    fixture.source.csv = RowSpec::parse(&keys, &Schemas::default(), "").unwrap().csv_dialect();
    fixture
}

#[test]
fn each_row_comes_once_after_its_header_and_with_its_line() {
    let long = "x".repeat(150);
    let rows = [
        "1;\"a\r\n\r\nb\"",
        "2;5\" é",
        "3;\"open",
        &format!("4;\"{long}\""),
        "5;\"\"\"\"",
        "6;last",
    ];
    let text = format!("\u{FEFF}Title\r\n\r\nid;note\r\n{}", rows.join("\r\n;\r\n"));
    for content in
        [text.clone().into_bytes(), utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes)]
    {
        let mut fixture = fixture(1000);
        fixture.write("a.txt", content);
        let sample = fixture.source.sample(&fixture.context, usize::MAX).unwrap();
        let ids: Vec<_> = sample.into_iter().filter_map(|it| it.message.id).collect();
        assert_eq!(ids, [4, 8, 10, 12, 14, 16].map(|line| format!("a.txt line {line}")));

        // After a restart, only a minute without change would show that the last row is whole.
        let expected = rows.map(|row| format!("id;note\n{row}"));
        assert_eq!(fixture.drain_with_crashes(), expected[..5]);
    }
}

#[test]
fn half_a_code_unit_after_the_last_row_is_not_passed_over() {
    let fixture = fixture(1000);
    fixture.write("a.csv", [utf16("\u{FEFF}a\n1\n", u16::to_le_bytes), vec![0xB9]].concat());
    let sample = fixture.source.sample(&fixture.context, usize::MAX).unwrap();
    assert_eq!(sample.iter().map(|it| it.defect.is_some()).collect::<Vec<_>>(), [false, true]);
}

#[test]
fn a_row_over_the_limit_costs_only_itself() {
    let mut fixture = fixture(128);
    fixture.write("a.csv", format!("a,b\n1,{}\n2,\"x\n{}", "x".repeat(500), "3,y\n".repeat(100)));
    let taken = fixture.drain();
    assert!(taken[0].starts_with("!a.csv: line 2 has 502 bytes"), "{}", taken[0]);
    assert_eq!((&taken[1][..], taken.len()), ("a,b\n2,\"x", 102));
}

#[test]
fn the_rest_of_a_row_that_was_taken_too_early_is_a_dead_letter() {
    let mut fixture = fixture(1000);
    fixture.write("a.csv", "a,b\n1,2");
    assert_eq!(fixture.drain(), ["a,b\n1,2"]);
    fixture.append("a.csv", "5\n3,4\n5,6");
    let taken = fixture.drain();
    assert!(taken[0].starts_with("!a.csv line 2: this is the rest of a row"), "{}", taken[0]);
    assert_eq!(taken[1..], ["a,b\n3,4"]);

    fixture.rename("a.csv", ".gone");
    assert_eq!(fixture.drain(), ["a,b\n5,6"]);
}

#[test]
fn a_file_that_was_taken_whole_is_not_taken_again_as_rows() {
    let (mut fixture, mut as_rows) = (Fixture::new(), fixture(1000));
    fixture.write("a.csv", "a,b\n1,2\n");
    assert_eq!(fixture.drain().len(), 1);
    fixture.source.csv = as_rows.source.csv.take();
    fixture.restart();
    assert_eq!(fixture.drain(), [""; 0]);
}
