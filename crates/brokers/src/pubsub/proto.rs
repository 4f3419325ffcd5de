//! The calls of `google.pubsub.v1` that are used, and their messages.

pub use googleapis_tonic_google_iam_v1::google::iam::v1::{
    TestIamPermissionsRequest, TestIamPermissionsResponse,
};
pub use googleapis_tonic_google_pubsub_v1::google::pubsub::v1::*;

pub const ACKNOWLEDGE: &str = "/google.pubsub.v1.Subscriber/Acknowledge";
pub const GET_SCHEMA: &str = "/google.pubsub.v1.SchemaService/GetSchema";
pub const GET_SUBSCRIPTION: &str = "/google.pubsub.v1.Subscriber/GetSubscription";
pub const GET_TOPIC: &str = "/google.pubsub.v1.Publisher/GetTopic";
pub const LIST_SUBSCRIPTIONS: &str = "/google.pubsub.v1.Subscriber/ListSubscriptions";
pub const LIST_TOPICS: &str = "/google.pubsub.v1.Publisher/ListTopics";
pub const MODIFY_ACK_DEADLINE: &str = "/google.pubsub.v1.Subscriber/ModifyAckDeadline";
pub const PUBLISH: &str = "/google.pubsub.v1.Publisher/Publish";
pub const PULL: &str = "/google.pubsub.v1.Subscriber/Pull";
pub const STREAMING_PULL: &str = "/google.pubsub.v1.Subscriber/StreamingPull";
pub const TEST_IAM_PERMISSIONS: &str = "/google.iam.v1.IAMPolicy/TestIamPermissions";
