//! The library as an application uses it. Back-pressure is tested in `forebay-core`, and against
//! each broker by the conformance suite.

use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use forebay::{Connection, ErrorKind, Message, PublishError};

include!("support/queue.rs");

const PATIENCE: Duration = Duration::from_secs(120);

fn rabbitmq(url: &str) -> Connection {
    Connection::builder("rabbitmq").set("url", url).build().expect("valid settings")
}

#[test]
fn each_mistake_in_building_has_its_kind_of_error() {
    let queue = ScratchQueue::new();
    let bus = rabbitmq(&queue.url);
    let no_room = bus.direct_publisher(&queue.name).on_back_pressure_wait(0).build_blocking();
    assert_eq!(no_room.unwrap_err().kind(), ErrorKind::Settings);
    let missing = bus.persistent_publisher(format!("{}-not", queue.name)).build_blocking();
    assert_eq!(missing.unwrap_err().kind(), ErrorKind::Name);

    let misspelt = Connection::builder("rabbitmq").set("url", &*queue.url).set("tls.ca_fil", "x");
    assert!(!format!("{misspelt:?}").contains(&queue.url));
    let error = misspelt.build().unwrap_err().to_string();
    assert_eq!(error, "tls.ca_fil: unknown key `ca_fil`; did you mean `ca_file`?");
}

#[test]
fn the_amqp_types_publish_and_keep_their_secrets() {
    let queue = ScratchQueue::new();
    let amqp = Connection::builder("amqp").set("url", queue.url.trim_end_matches("/%2f"));
    let builder = amqp.build().unwrap().persistent_publisher(format!("/queues/{}", queue.name));
    builder.build_blocking().unwrap().publish_and_wait(Message::new("x"), PATIENCE).unwrap();
    assert_eq!(queue.count(), 1);

    let string = "Endpoint=sb://localhost/;SharedAccessKeyName=n;SharedAccessKey=hunter2";
    for (kind, key, value) in [
        ("solace", "url", "amqp://me:hunter2@localhost"),
        ("servicebus", "connection_string", string),
    ] {
        let connection = Connection::builder(kind).set(key, value).build().unwrap();
        assert!(!format!("{connection:?}").contains("hunter2"));
    }
}

#[test]
fn threads_share_a_waiting_publisher() {
    let queue = ScratchQueue::new();
    let builder = rabbitmq(&queue.url).persistent_publisher(&queue.name).on_back_pressure_wait(7);
    let publisher = builder.build_blocking().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..100).for_each(|_| publisher.publish(Message::new("x")).unwrap()));
        }
    });
    publisher.publish_and_wait(Message::new("last"), PATIENCE).unwrap();
    assert_eq!(queue.count(), 401);
}

#[tokio::test]
async fn a_blocking_publisher_also_works_inside_async_code() {
    let queue = ScratchQueue::new();
    let publisher =
        rabbitmq(&queue.url).persistent_publisher(&queue.name).build_blocking().unwrap();
    (0..300).for_each(|_| publisher.publish_with_context(Message::new("x"), ()).unwrap());
    assert_eq!(publisher.terminate(PATIENCE).sent, 300);
    assert!(matches!(publisher.publish(Message::new("x")), Err(PublishError::Terminated(_))));
}

#[tokio::test]
async fn a_direct_publisher_tells_its_listener_of_failures_alone() {
    let queue = ScratchQueue::new();
    let (sender, failures) = mpsc::channel();
    let builder = rabbitmq(&queue.url).direct_publisher(&queue.name);
    let building = builder.on_failure(move |error| sender.send(error).unwrap()).build();
    let publisher = tokio::spawn(building).await.unwrap().unwrap();
    publisher.publish(Message::new("sent")).await.unwrap();
    while publisher.counts().sent == 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    // The runtime has one thread, so nothing is sent between these two lines.
    publisher.try_publish(Message::new("dropped")).unwrap();
    drop(publisher);
    let heard = tokio::task::spawn_blocking(move || failures.iter().collect::<Vec<_>>());
    let heard: Vec<_> = heard.await.unwrap().into_iter().map(PublishError::into_message).collect();
    assert_eq!(heard, [Some(Message::new("dropped"))]);
}

#[test]
fn one_brokers_feature_brings_no_other_client_and_no_arrow() {
    let clients = [
        ("amqp", "fe2o3-amqp"),
        ("kafka", "rdkafka"),
        ("pubsub", "google-cloud-auth"),
        ("rabbitmq", "lapin"),
        ("sqs", "aws-sdk-sqs"),
    ];
    for (feature, _) in clients {
        let tree = "tree --offline -p forebay -e normal --prefix none --no-default-features -F";
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(tree.split(' ')).arg(feature).env_remove("CARGO_RESOLVER_FEATURE_UNIFICATION");
        let output = cargo.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let crates = String::from_utf8(output.stdout).unwrap();
        let has = |name: &str| crates.lines().any(|line| line.starts_with(name));
        for (other, client) in clients {
            assert_eq!(has(client), other == feature, "{client} with the feature {feature}");
        }
        for heavy in ["arrow", "parquet", "clap", "forebay-rows", "forebay-stores"] {
            assert!(!has(heavy), "{heavy} with the feature {feature}");
        }
    }
}
