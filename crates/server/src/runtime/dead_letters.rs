//! Dead letters. An id belongs to one target, and a page starts at an id, so it costs the same
//! wherever it is.

use axum::http::{HeaderName, header};
use bytes::Bytes;
use forebay_core::blocking;
use forebay_core::engine::{DeadLetter, LanePhase};
use forebay_node::report::dead_letter::{self, DEAD_LETTERS, Kind, Summary, Whole};
use forebay_node::runtime::{Operation, Request, Selection};
use forebay_rows::LaneStatus;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{change, page_size, require_known};
use crate::{Api, ApiError, App, Done, Json, Path, Query, Reply};

const SHOWN_BODY_BYTES: usize = 256 << 10;

pub fn routes(api: &mut Api) {
    let path = |rest| format!("/consumers/{{name}}/dead-letters{rest}");
    api.tag("Dead letters");
    api.get(&path(""), "List one target's, oldest first", list);
    api.get(&path("/{id}"), "Show one, with the first 256 KiB of its body", show);
    api.get(&path("/{id}/body"), "Download its body, byte for byte", body);
    api.post(&path("/replay"), "Deliver them again under the config as it is now", replay);
    api.post(&path("/drop"), "Discard them for good", discard);
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PageQuery {
    /// Default: the first that has any.
    target: Option<String>,
    /// The `next` of the page before.
    from: Option<u64>,
    limit: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TargetQuery {
    /// Needed when several targets have dead letters.
    target: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct DeadLetterPage {
    #[serde(flatten)]
    page: Page,
    dead_letters: Vec<Summary>,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Page {
    targets: Vec<TargetCount>,
    /// The one that is listed.
    target: Option<String>,
    total: u64,
    /// Of the target's newest dead letter.
    #[serde(skip_serializing_if = "Option::is_none")]
    last_id: Option<u64>,
    next: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
struct TargetCount {
    name: String,
    count: u64,
}

#[derive(Serialize, JsonSchema)]
struct ShownDeadLetter {
    #[serde(flatten)]
    letter: Whole,
    is_cut: bool,
}

/// Either `target` with `ids`, or `all`, which `target` may narrow.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct DeadLetterChoice {
    target: Option<String>,
    ids: Option<Vec<u64>>,
    #[serde(default)]
    all: bool,
    /// With `all` and `target`, only those up to this id, such as the `last_id` of a listing.
    through: Option<u64>,
}

/// One page of a consumer's dead letters or late rows.
pub async fn read_page<T>(
    app: &App,
    name: &str,
    query: PageQuery,
    Kind { count, open, last_id }: Kind,
    describe: fn(&str, DeadLetter) -> T,
) -> Result<(Page, Vec<T>), ApiError> {
    let (limit, status) = (page_size(query.limit)?, require_known(app, name)?);
    let stored = dead_letter::read(&app.node.folder, name, &status, count).await?;
    let Some((snapshot, counts)) = stored else { return Ok(Default::default()) };
    let first = counts.iter().find(|(_, count)| *count > 0).or(counts.first());
    let Some(target) = query.target.or(first.map(|(name, _)| name.clone())) else {
        return Ok(Default::default());
    };
    let mut letters = open(&snapshot, &target, query.from.unwrap_or(0)..u64::MAX)?;
    let items = letters.by_ref().take(limit).map(|it| it.map(|it| describe(&target, it)));
    let items = items.collect::<Result<_, _>>()?;
    let page = Page {
        last_id: last_id(&snapshot, &target),
        next: letters.next().transpose()?.map(|letter| letter.id),
        total: counts.iter().find(|(name, _)| *name == target).map_or(0, |(_, count)| *count),
        target: Some(target),
        targets: counts.into_iter().map(|(name, count)| TargetCount { name, count }).collect(),
    };
    Ok((page, items))
}

async fn list(
    app: App,
    Path(name): Path<String>,
    Query(query): Query<PageQuery>,
) -> Reply<DeadLetterPage> {
    let describe = |target: &str, letter| Summary::of(target, &letter);
    let (page, dead_letters) = read_page(&app, &name, query, DEAD_LETTERS, describe).await?;
    Ok(Json(DeadLetterPage { page, dead_letters }))
}

async fn find(
    app: &App,
    (name, id): (String, u64),
    target: Option<String>,
) -> Result<(String, DeadLetter), ApiError> {
    let missing = || ApiError::not_found(format!("`{name}` has no dead letter {id}"));
    let status = require_known(app, &name)?;
    let stored = dead_letter::read(&app.node.folder, &name, &status, DEAD_LETTERS.count).await?;
    let (snapshot, mut counts) = stored.ok_or_else(missing)?;
    counts.retain(|(_, count)| *count > 0);
    if target.is_none() && counts.len() > 1 {
        return Err(ApiError::invalid("each target has its own ids; name one").field("target"));
    }
    let target = target.or(counts.pop().map(|(lane, _)| lane)).ok_or_else(missing)?;
    let letter = snapshot.dead_letters(&target, id..id.saturating_add(1))?.next();
    Ok((target, letter.ok_or_else(missing)??))
}

async fn show(
    app: App,
    Path(place): Path<(String, u64)>,
    Query(query): Query<TargetQuery>,
) -> Reply<ShownDeadLetter> {
    let (target, letter) = find(&app, place, query.target).await?;
    let is_cut = letter.record.message.body.as_ref().is_some_and(|it| it.len() > SHOWN_BODY_BYTES);
    Ok(Json(ShownDeadLetter { letter: Whole::of(&target, &letter, SHOWN_BODY_BYTES), is_cut }))
}

async fn body(
    app: App,
    Path(place): Path<(String, u64)>,
    Query(query): Query<TargetQuery>,
) -> Result<([(HeaderName, String); 1], Bytes), ApiError> {
    let (_, letter) = find(&app, place, query.target).await?;
    let disposition = format!("attachment; filename=\"dead-letter-{}.bin\"", letter.id);
    let body = letter.record.message.body.unwrap_or_default();
    Ok(([(header::CONTENT_DISPOSITION, disposition)], body))
}

async fn replay(
    app: App,
    Path(name): Path<String>,
    Json(choice): Json<DeadLetterChoice>,
) -> Reply<Done> {
    let is_removed = |lane: &LaneStatus| {
        lane.state == LanePhase::Removed && choice.target.as_ref() == Some(&lane.name)
    };
    let is_back =
        || Some(app.config().ok()?.consumer(&name).ok()?.lane(choice.target.as_deref()).is_ok());
    if require_known(&app, &name)?.targets.iter().any(is_removed) && is_back() != Some(true) {
        let why =
            "their target has left the config, so they would wait for ever; put it back first";
        return Err(ApiError::conflict(why));
    }
    let letters = choice.letters(&app, &name)?;
    operate(&app, name, Operation::Replay(letters)).await
}

async fn discard(
    app: App,
    Path(name): Path<String>,
    Json(choice): Json<DeadLetterChoice>,
) -> Reply<Done> {
    let letters = choice.letters(&app, &name)?;
    operate(&app, name, Operation::Drop(letters)).await
}

pub async fn operate(app: &App, name: String, operation: Operation) -> Reply<Done> {
    require_known(app, &name)?;
    if !blocking(|| app.node.folder.spooled_consumers())?.contains(&name) {
        return Err(ApiError::conflict(format!("`{name}` has not run yet, and has no spool")));
    }
    change(app, Request::Operate(name, operation)).await
}

impl DeadLetterChoice {
    fn letters(self, app: &App, name: &str) -> Result<Selection, ApiError> {
        if let Some(through) = self.through {
            let (Some(lane), None, true) = (self.target, self.ids, self.all) else {
                return Err(ApiError::invalid("this goes with `target` and `all`").field("through"));
            };
            require_known(app, name)?;
            let snapshot = blocking(|| app.node.folder.snapshot(name))?;
            let runs = snapshot.map(|it| it.dead_letter_ids(&lane)).transpose()?;
            let ids =
                runs.into_iter().flatten().flatten().take_while(|id| *id <= through).collect();
            return Ok(Selection { lane: Some(lane), ids: Some(ids) });
        }
        match (self.target, self.ids, self.all) {
            (lane, None, true) => Ok(Selection { lane, ids: None }),
            (lane @ Some(_), ids @ Some(_), false) => Ok(Selection { lane, ids }),
            (None, Some(_), false) => {
                Err(ApiError::invalid("each target has its own ids; name one").field("target"))
            }
            _ => Err(ApiError::invalid("give either `ids` or `all`: true").field("ids")),
        }
    }
}
