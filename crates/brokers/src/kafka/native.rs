//! The calls of librdkafka that the `rdkafka` crate lacks. All unsafe code of the connector is here.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, slice};

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::bindings as sys;
use rdkafka::client::Client;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::BorrowedMessage;
use rdkafka::producer::{BaseProducer, Producer, ProducerContext};
use tokio::sync::Notify;

/// Operations of Kafka's access rules, with the protocol's numbers.
#[derive(Debug, Clone, Copy)]
pub(super) enum Access {
    Read = 3,
    Write = 4,
}

pub(super) struct Description {
    pub id: String,
    /// Those of the operations asked about that the brokers say are not allowed.
    pub denied: Vec<Access>,
}

/// A pointer that librdkafka gave us to destroy.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Option<Self> {
        (!pointer.is_null()).then(|| Self(pointer, destroy))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer is not null, is ours alone, and came with its own destructor.
        unsafe { (self.1)(self.0) }
    }
}

pub(super) fn describe<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    access: &[Access],
    timeout: Duration,
) -> Result<Description, Code> {
    let name = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
    let timeout_ms = c_int::try_from(timeout.as_millis()).unwrap_or(c_int::MAX);
    let client = client.native_ptr();
    // SAFETY: the client outlives this call. The request copies its names and options, and the
    // result is read only while its event lives.
    unsafe {
        let queue = Owned::new(sys::rd_kafka_queue_new(client), sys::rd_kafka_queue_destroy);
        let topics = sys::rd_kafka_TopicCollection_of_topic_names(&mut name.as_ptr(), 1);
        let topics = Owned::new(topics, sys::rd_kafka_TopicCollection_destroy);
        let operation = sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS;
        let options = sys::rd_kafka_AdminOptions_new(client, operation);
        let options = Owned::new(options, sys::rd_kafka_AdminOptions_destroy);
        let (Some(queue), Some(topics), Some(options)) = (queue, topics, options) else {
            return Err(Code::CriticalSystemResource);
        };
        let with_access = c_int::from(!access.is_empty());
        let error =
            sys::rd_kafka_AdminOptions_set_include_authorized_operations(options.0, with_access);
        drop(Owned::new(error, sys::rd_kafka_error_destroy));

        sys::rd_kafka_DescribeTopics(client, topics.0, options.0, queue.0);
        let event = sys::rd_kafka_queue_poll(queue.0, timeout_ms);
        let event =
            Owned::new(event, sys::rd_kafka_event_destroy).ok_or(Code::OperationTimedOut)?;
        succeeded(sys::rd_kafka_event_error(event.0))?;
        let result = sys::rd_kafka_event_DescribeTopics_result(event.0);
        if result.is_null() {
            return Err(Code::BadMessage);
        }
        let mut count = 0;
        let topics = sys::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        if count == 0 {
            return Err(Code::BadMessage);
        }
        read_description(*topics, access)
    }
}

/// # Safety
/// `topic` must belong to an event that is alive.
unsafe fn read_description(
    topic: *const sys::rd_kafka_TopicDescription_t,
    access: &[Access],
) -> Result<Description, Code> {
    // SAFETY: everything read here is part of `topic`. Operations are read as integers, since a
    // newer broker may name one that the bindings' enum lacks.
    unsafe {
        let error = sys::rd_kafka_TopicDescription_error(topic);
        if !error.is_null() {
            succeeded(sys::rd_kafka_error_code(error))?;
        }
        let id = sys::rd_kafka_TopicDescription_topic_id(topic);
        let high = sys::rd_kafka_Uuid_most_significant_bits(id);
        let low = sys::rd_kafka_Uuid_least_significant_bits(id);
        let mut count = 0;
        let allowed = sys::rd_kafka_TopicDescription_authorized_operations(topic, &mut count);
        let mut denied = Vec::new();
        if !allowed.is_null() && count > 0 {
            let allowed = slice::from_raw_parts(allowed.cast::<u32>(), count);
            denied.extend(access.iter().filter(|wanted| !allowed.contains(&(**wanted as u32))));
        }
        Ok(Description { id: format!("{high:016x}{low:016x}"), denied })
    }
}

/// The topic's settings, such as `retention.ms`.
pub(super) fn settings<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    timeout: Duration,
) -> Result<HashMap<String, String>, Code> {
    let name = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
    let timeout_ms = c_int::try_from(timeout.as_millis()).unwrap_or(c_int::MAX);
    let client = client.native_ptr();
    // SAFETY: the client outlives this call. The request copies its resource, and the result is
    // read only while its event lives.
    unsafe {
        let queue = Owned::new(sys::rd_kafka_queue_new(client), sys::rd_kafka_queue_destroy);
        let kind = sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
        let resource = sys::rd_kafka_ConfigResource_new(kind, name.as_ptr());
        let resource = Owned::new(resource, sys::rd_kafka_ConfigResource_destroy);
        let (Some(queue), Some(mut resource)) = (queue, resource) else {
            return Err(Code::CriticalSystemResource);
        };
        sys::rd_kafka_DescribeConfigs(client, &raw mut resource.0, 1, ptr::null(), queue.0);
        let event = sys::rd_kafka_queue_poll(queue.0, timeout_ms);
        let event =
            Owned::new(event, sys::rd_kafka_event_destroy).ok_or(Code::OperationTimedOut)?;
        succeeded(sys::rd_kafka_event_error(event.0))?;
        let result = sys::rd_kafka_event_DescribeConfigs_result(event.0);
        if result.is_null() {
            return Err(Code::BadMessage);
        }
        let mut count = 0;
        let resources = sys::rd_kafka_DescribeConfigs_result_resources(result, &mut count);
        if count == 0 {
            return Err(Code::BadMessage);
        }
        succeeded(sys::rd_kafka_ConfigResource_error(*resources))?;
        let entries = sys::rd_kafka_ConfigResource_configs(*resources, &mut count);
        let text = |it: *const c_char| {
            (!it.is_null()).then(|| CStr::from_ptr(it).to_string_lossy().into_owned())
        };
        let pair = |index| {
            let entry = *entries.add(index);
            text(sys::rd_kafka_ConfigEntry_name(entry))
                .zip(text(sys::rd_kafka_ConfigEntry_value(entry)))
        };
        Ok((0..count).filter_map(pair).collect())
    }
}

fn succeeded(error: sys::rd_kafka_resp_err_t) -> Result<(), Code> {
    match error.into() {
        Code::NoError => Ok(()),
        code => Err(code),
    }
}

/// Visits each header's name and value. The crate's own reader panics at a name that is not
/// UTF-8, and passes over headers that cannot be parsed.
pub(super) fn each_header(
    record: &BorrowedMessage<'_>,
    mut visit: impl FnMut(&[u8], Option<&[u8]>),
) -> Result<(), Code> {
    let mut headers = ptr::null_mut();
    // SAFETY: the headers belong to `record`, and `visit` cannot keep what it is lent.
    unsafe {
        match succeeded(sys::rd_kafka_message_headers(record.ptr(), &mut headers)) {
            Err(Code::NoEnt) => return Ok(()),
            other => other?,
        }
        for index in 0..sys::rd_kafka_header_cnt(headers) {
            let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
            let error =
                sys::rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut size);
            succeeded(error)?;
            let value = (!value.is_null()).then(|| slice::from_raw_parts(value.cast(), size));
            visit(CStr::from_ptr(name).to_bytes(), value);
        }
    }
    Ok(())
}

/// The epoch of the leader that wrote the record, where the brokers have epochs.
pub(super) fn leader_epoch(record: &BorrowedMessage<'_>) -> Option<i32> {
    // SAFETY: the record is alive, and is a consumer's.
    let epoch = unsafe { sys::rd_kafka_message_leader_epoch(record.ptr()) };
    (epoch >= 0).then_some(epoch)
}

/// Where each partition ended in its last fetch, if it has had one. It asks no broker.
pub(super) fn high_watermarks<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    partitions: Vec<i32>,
) -> Vec<(i32, i64)> {
    let Ok(name) = CString::new(topic) else { return Vec::new() };
    let cached = |partition| {
        let (client, mut low, mut high) = (client.native_ptr(), -1, -1);
        // SAFETY: the client and the name outlive the call, which is thread-safe.
        let error = unsafe {
            sys::rd_kafka_get_watermark_offsets(
                client,
                name.as_ptr(),
                partition,
                &mut low,
                &mut high,
            )
        };
        (succeeded(error).is_ok() && high >= 0).then_some((partition, high))
    };
    partitions.into_iter().filter_map(cached).collect()
}

/// Whether a record of a delivery report failed only for another one in its batch. When there is
/// just one bad record, librdkafka gives all the same code, and only this text differs.
pub(super) fn failed_for_another(record: &BorrowedMessage<'_>) -> bool {
    // SAFETY: the text is null, or lives as long as `record`.
    unsafe {
        let text = sys::rd_kafka_message_produce_errstr(record.ptr());
        !text.is_null() && CStr::from_ptr(text).to_string_lossy().contains("was part of a batch")
    }
}

/// The `rdkafka` crate drops the offset from the event for a partition's end, but not this text.
pub(super) fn end_offset_in(reason: &str) -> Option<i64> {
    reason.split_once("end of partition at offset ")?.1.split(' ').next()?.parse().ok()
}

/// Reads librdkafka's line "Topic NAME changed id from OLD to NEW", whose ids are in Base64.
pub(super) fn new_topic_id_in(line: &str) -> Option<String> {
    let (_, new) = line.split_once(" changed id from ")?.1.split_once(" to ")?;
    let bytes = BASE64_STANDARD_NO_PAD.decode(new).ok()?.try_into().ok()?;
    Some(format!("{:032x}", u128::from_be_bytes(bytes)))
}

/// Fails the messages that a producer has not sent yet. The crate's `purge` waits for the brokers'
/// threads, which may be stuck in a name look-up.
pub(super) fn purge_without_waiting<C: ClientContext>(producer: &Client<C>) {
    let flags = sys::RD_KAFKA_PURGE_F_QUEUE | sys::RD_KAFKA_PURGE_F_NON_BLOCKING;
    // SAFETY: the client is alive, and the call is thread-safe.
    unsafe { sys::rd_kafka_purge(producer.native_ptr(), flags) };
}

/// A consumer or a producer, which owns its native client.
pub(super) trait OwnsClient {
    fn pointer(&self) -> *mut sys::rd_kafka_t;
}

impl<C: ConsumerContext> OwnsClient for BaseConsumer<C> {
    fn pointer(&self) -> *mut sys::rd_kafka_t {
        self.client().native_ptr()
    }
}

impl<C: ProducerContext> OwnsClient for BaseProducer<C> {
    fn pointer(&self) -> *mut sys::rd_kafka_t {
        self.client().native_ptr()
    }
}

/// A client to which a task can give tokens. The task does not share in owning it, since the last
/// owner blocks while it is destroyed.
#[derive(derive_more::Deref)]
pub(super) struct WithTokenSlot<T> {
    #[deref]
    client: T,
    slot: TokenSlot,
}

#[derive(Clone)]
pub(super) struct TokenSlot {
    client: Arc<Mutex<Option<LiveClient>>>,
    closed: Arc<Notify>,
}

struct LiveClient(*mut sys::rd_kafka_t);

// SAFETY: librdkafka's calls are thread-safe.
unsafe impl Send for LiveClient {}

impl<T: OwnsClient> WithTokenSlot<T> {
    pub fn new(client: T) -> (Self, TokenSlot) {
        let live = Arc::new(Mutex::new(Some(LiveClient(client.pointer()))));
        let slot = TokenSlot { client: live, closed: Arc::default() };
        (Self { client, slot: slot.clone() }, slot)
    }
}

impl<T> Drop for WithTokenSlot<T> {
    fn drop(&mut self) {
        self.slot.client.lock().take();
        self.slot.closed.notify_one();
    }
}

impl TokenSlot {
    pub async fn closed(&self) {
        self.closed.notified().await;
    }

    /// The error does not quote the token.
    pub fn set(
        &self,
        token: &str,
        expiry_since_epoch: Duration,
        extensions: &BTreeMap<String, String>,
    ) -> Result<(), String> {
        let texts = extensions.iter().flat_map(|(name, value)| [name.as_str(), value]);
        let texts: Result<Vec<_>, _> = [token].into_iter().chain(texts).map(CString::new).collect();
        let texts = texts.map_err(|_| "it holds a NUL character")?;
        let mut pairs = Vec::from_iter(texts[1..].iter().map(|it| it.as_ptr()));
        let expiry_ms = expiry_since_epoch.as_millis().try_into().unwrap_or(i64::MAX);
        let (client, mut reason) = (self.client.lock(), [0; 256]);
        let Some(LiveClient(client)) = &*client else { return Ok(()) };
        // SAFETY: the client cannot be destroyed while the lock is held. The call copies its
        // strings, and ends `reason` with a NUL.
        unsafe {
            let error = sys::rd_kafka_oauthbearer_set_token(
                *client,
                texts[0].as_ptr(),
                expiry_ms,
                c"forebay".as_ptr(),
                pairs.as_mut_ptr(),
                pairs.len(),
                reason.as_mut_ptr(),
                reason.len(),
            );
            succeeded(error).map_err(|_| CStr::from_ptr(reason.as_ptr()).to_string_lossy().into())
        }
    }
}

/// Topics are described by the controller, and a mock cluster starts with none.
#[cfg(test)]
pub(super) fn elect_mock_controller<C: ClientContext>(owner: &Client<C>) {
    // SAFETY: the cluster lives as long as the client that owns it.
    unsafe {
        let cluster = sys::rd_kafka_handle_mock_cluster(owner.native_ptr());
        assert!(!cluster.is_null(), "the client has no mock cluster");
        sys::rd_kafka_mock_set_controller_id(cluster, 1);
    }
}

#[cfg(test)]
mod tests {
    use forebay_core::{Header, Identity};
    use rdkafka::message::OwnedHeaders;
    use rdkafka::mocking::MockCluster;
    use rdkafka::producer::BaseRecord;
    use rdkafka::{ClientConfig, Offset, TopicPartitionList};

    use super::*;
    use crate::kafka::record::RecordReader;

    /// No vendor's client for Python or Java can send such a name, so this uses the C one.
    #[test]
    fn a_header_name_that_is_not_utf8_is_a_defect_and_not_a_panic() {
        let (cluster, timeout) = (MockCluster::new(1).unwrap(), Duration::from_secs(120));
        cluster.create_topic("t", 1, 1).unwrap();
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", cluster.bootstrap_servers()).set("group.id", "g");

        let headers = OwnedHeaders::new();
        let list = ptr::from_ref(headers.as_borrowed()).cast_mut().cast();
        // SAFETY: a `BorrowedHeaders` is the C list itself, and the call copies the strings.
        unsafe {
            sys::rd_kafka_header_add(list, c"caf\xE9".as_ptr(), -1, c"x".as_ptr().cast(), -1)
        };
        let producer: BaseProducer = config.create().unwrap();
        producer.send(BaseRecord::<(), str>::to("t").payload("body").headers(headers)).unwrap();
        producer.flush(timeout).unwrap();

        let consumer: BaseConsumer = config.create().unwrap();
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition_offset("t", 0, Offset::Beginning).unwrap();
        consumer.assign(&partitions).unwrap();
        let record = consumer.poll(timeout).unwrap().unwrap();
        let incoming = RecordReader::new("t").read(&record, Identity::None);
        assert_eq!(incoming.message.headers, [Header::new(r"caf\xe9", "x")]);
        assert!(incoming.defect.unwrap().ends_with("is not UTF-8"));
    }
}
