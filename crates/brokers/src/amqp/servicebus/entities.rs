//! Lists a namespace's queues, topics and subscriptions, which takes the right Manage.

use forebay_core::{Fault, Listing};
use quick_xml::events::Event;
use url::Url;

use super::Tokens;
use crate::amqp::settings::Broker;
use crate::listing;

/// Each topic costs a request.
const MOST_TOPICS: usize = 50;

pub(super) async fn list(broker: &Broker, tokens: &Tokens, base: &Url) -> Result<Listing, Fault> {
    let authorization = tokens.authorization().await?;
    let names = async |path: &str| {
        let mut url = base.clone();
        url.set_path(path);
        url.set_query(Some("api-version=2021-05&$top=1000"));
        let sign =
            |request: reqwest::RequestBuilder| request.header("Authorization", &authorization);
        listing::get(&broker.peer, url, sign).await.map(|feed| titles(&feed))
    };
    let (mut listing, topics) =
        (Listing::of_both(names("$Resources/queues").await?), names("$Resources/topics").await?);
    for topic in topics.iter().take(MOST_TOPICS) {
        let folder = format!("{topic}/subscriptions");
        listing.sources.extend(names(&folder).await?.iter().map(|name| format!("{folder}/{name}")));
    }
    listing.targets.extend(topics);
    Ok(listing)
}

/// Those of an Atom feed's entries. An entity's name has nothing that XML escapes.
fn titles(feed: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(feed);
    let (mut reader, mut titles, mut is_in_entry) =
        (quick_xml::Reader::from_str(&text), Vec::new(), false);
    loop {
        match reader.read_event() {
            Ok(Event::Start(tag)) if tag.local_name().into_inner() == "entry" => is_in_entry = true,
            Ok(Event::Start(tag)) if is_in_entry && tag.local_name().into_inner() == "title" => {
                titles.extend(reader.read_text(tag.name()).ok().map(|it| it.to_string()));
            }
            Ok(Event::Eof) | Err(_) => return titles,
            Ok(_) => {}
        }
    }
}
