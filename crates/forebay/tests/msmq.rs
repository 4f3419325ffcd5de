//! The library with an MSMQ connection, against a server that answers every request alike.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;
use std::time::Duration;

use forebay::{Connection, ErrorKind, Message};

/// A connection to such a server, and the bodies of the requests that it gets.
fn answering(status: u16) -> std::io::Result<(Connection, mpsc::Receiver<String>)> {
    let (server, (seen, bodies)) = (TcpListener::bind("127.0.0.1:0")?, mpsc::channel());
    let url = format!("http://{}", server.local_addr()?);
    std::thread::spawn(move || -> std::io::Result<()> {
        loop {
            let mut client = BufReader::new(server.accept()?.0);
            let head = (&mut client).lines().map_while(Result::ok).take_while(|it| !it.is_empty());
            let length = |line: String| line.strip_prefix("content-length: ")?.parse::<u64>().ok();
            let (length, mut body) = (head.filter_map(length).sum::<u64>(), String::new());
            (&mut client).take(length).read_to_string(&mut body)?;
            let _ = seen.send(body);
            let answer = format!("HTTP/1.1 {status} \r\nconnection: close\r\n\r\n");
            client.get_mut().write_all(answer.as_bytes())?;
        }
    });
    let connection = Connection::builder("msmq").set("url", url).build();
    Ok((connection.map_err(std::io::Error::other)?, bodies))
}

#[test]
fn a_message_is_posted_with_its_label() {
    let (msmq, bodies) = answering(200).unwrap();
    let builder = msmq.persistent_publisher("private$/orders").option("probe", false);
    let publisher = builder.option("delivery_receipts", false).build_blocking().unwrap();
    let message = Message::new("one order").with_property("subject", "a label");
    publisher.publish_and_wait(message, Duration::from_secs(120)).unwrap();
    let posted = bodies.try_iter().last().unwrap();
    for part in ["<action>MSMQ:a label</action>", "<durable/>", "\r\n\r\none order--"] {
        assert!(posted.contains(part), "{posted}");
    }
}

#[test]
fn each_mistake_has_its_kind_of_error_and_shows_no_password() {
    let (msmq, _) = answering(400).unwrap();
    let missing = msmq.persistent_publisher("private$/absent").build_blocking();
    assert_eq!(missing.unwrap_err().kind(), ErrorKind::Name);
    let builder = Connection::builder("msmq").set("url", "https://user:hunter2@host");
    assert!(!format!("{builder:?}").contains("hunter2"));
    let error = builder.build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Settings);
    assert!(!format!("{error} {error:?}").contains("hunter2"));
}
