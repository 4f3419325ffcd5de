//! Made-up orders, with the flaws that real ones have.

use std::io::{self, Write};

use forebay_core::Timestamp;

const PLACES: [(&str, &[&str]); 6] = [
    ("Köln", &["Jonas Weber", "Lena Müller"]),
    ("Lagos", &["Ada Okafor", "Tunde Bello"]),
    ("Leeds", &["Amy Shaw", "Tom Patel"]),
    ("Pune", &["Asha Rao", "Dev Joshi"]),
    ("São Paulo", &["João Lima", "Bia Souza"]),
    ("大阪", &["佐藤 花", "田中 蓮"]),
];
const GOODS: [(&str, u32); 6] = [
    ("kettle", 3490),
    ("teapot", 2250),
    ("mug", 799),
    ("grinder", 5895),
    ("filter", 349),
    ("scale", 1975),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    TextTotal,
    CutOff,
}

pub struct Orders {
    random: fastrand::Rng,
    /// How many there have been.
    pub count: u64,
}

impl Orders {
    pub fn new() -> Self {
        Self { random: fastrand::Rng::with_seed(7), count: 0 }
    }

    pub fn next(&mut self, at: Timestamp, says_express: bool, flaw: Option<Flaw>) -> String {
        let random = &mut self.random;
        self.count += 1;
        let (city, names) = PLACES[random.usize(..PLACES.len())];
        let name = names[random.usize(..names.len())];
        let (mut lines, mut cents) = (Vec::new(), 0);
        for _ in 0..random.u32(1..=2) {
            let ((item, price), quantity) = (GOODS[random.usize(..GOODS.len())], random.u32(1..=3));
            lines.push(format!(r#"{{"item":"{item}","quantity":{quantity}}}"#));
            cents += price * quantity;
        }
        let total = match flaw {
            Some(Flaw::TextTotal) => "\"n/a\"".to_owned(),
            _ => format!("{}.{:02}", cents / 100, cents % 100),
        };
        let mut order = format!(
            r#"{{"id":{},"at":"{at}","customer":{{"name":"{name}","city":"{city}"}},"total":{total},"lines":[{}]{}}}"#,
            self.count,
            lines.join(","),
            if says_express { format!(r#","express":{}"#, random.bool()) } else { String::new() },
        );
        if flaw == Some(Flaw::CutOff) {
            order.truncate(order.find("\"customer").unwrap_or(0));
        }
        order
    }
}

/// Writes `count` lines of JSON. Those from half way on have a field that the first lack, one has
/// text where its total should be, and one is cut off.
pub fn write(count: u64, out: &mut impl Write) -> io::Result<()> {
    let mut orders = Orders::new();
    let first_second = Timestamp::now().as_micros() / 1_000_000 - count as i64;
    for number in 0..count {
        let at = Timestamp::from_micros((first_second + number as i64) * 1_000_000);
        let flaw = match number {
            _ if number == count - 1 => Some(Flaw::TextTotal),
            _ => (number == count / 3).then_some(Flaw::CutOff),
        };
        writeln!(out, "{}", orders.next(at, number >= count / 2, flaw))?;
    }
    out.flush()
}
