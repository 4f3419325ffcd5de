// A queue on the test RabbitMQ, made and read with the bare client. The examples in the
// documentation include this file.

struct ScratchQueue {
    url: String,
    name: String,
}

impl ScratchQueue {
    fn new() -> Self {
        let url = std::env::var("FOREBAY_TEST_RABBITMQ_URL")
            .expect("this test needs RabbitMQ: see docs/testing.md");
        let queue = Self { url, name: format!("scratch-{:x}", fastrand::u64(..)) };
        queue.count();
        queue
    }

    /// Declares it, if need be. The broker deletes it ten minutes later.
    fn count(&self) -> u32 {
        let declare = async {
            let connection = lapin::Connection::connect(&self.url, Default::default()).await?;
            let mut arguments = lapin::types::FieldTable::default();
            arguments.insert("x-expires".into(), 600_000.into());
            let durable = lapin::options::QueueDeclareOptions::durable();
            let channel = connection.create_channel().await?;
            let queue = channel.queue_declare(self.name.as_str().into(), durable, arguments).await?;
            connection.close(200, "OK".into()).await.map(|()| queue.message_count())
        };
        // On a thread of its own, so that async and blocking tests can both call it.
        let run = || tokio::runtime::Runtime::new().expect("a runtime").block_on(declare);
        std::thread::scope(|scope| scope.spawn(run).join()).expect("no panic").expect("a queue")
    }
}
