//! What an operator can do to one target: skip, rewind, resume and widen.

use forebay_core::Timestamp;
use forebay_core::engine::Rewind;
use forebay_node::runtime::Operation;
use forebay_node::tables::WideningPlan;
use forebay_rows::parse_type;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::dead_letters::operate;
use super::require_known;
use crate::{Api, ApiError, App, Done, Json, Path, Reply};

pub fn routes(api: &mut Api) {
    api.tag("Targets");
    api.post("/consumers/{name}/skip", "Give up a target's pending messages", skip);
    api.post("/consumers/{name}/rewind", "Send a target earlier messages again", rewind);
    api.post("/consumers/{name}/resume", "Go on without what a restored target has lost", resume);
    api.post("/consumers/{name}/widen", "Plan the widening of a target's columns, or do it", widen);
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Skip {
    target: String,
    /// The target's `accepted` in status. Nothing is skipped if more has come since.
    accepted: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RewindTo {
    target: String,
    /// `start`, or a time with its offset. Default: what the target has lost, or else the start.
    to: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Resume {
    target: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Widen {
    target: String,
    /// With `type`. Without both, it is what the config and the dead letters need.
    column: Option<String>,
    r#type: Option<String>,
    /// The `changes` of an earlier reply. Only with these is it done, and only if they still hold.
    confirm: Option<Vec<String>>,
}

#[derive(Serialize, JsonSchema)]
struct Widened {
    changes: Vec<String>,
    /// How many dead letters then fit, and are replayed.
    replayed: usize,
    done: bool,
}

async fn skip(app: App, Path(name): Path<String>, Json(body): Json<Skip>) -> Reply<Done> {
    let operation = match (body.target, body.accepted) {
        (lane, Some(accepted)) => Operation::SkipExactly { lane, accepted },
        (lane, None) => Operation::Skip { lane },
    };
    operate(&app, name, operation).await
}

async fn rewind(app: App, Path(name): Path<String>, Json(body): Json<RewindTo>) -> Reply<Done> {
    let to = match body.to.as_deref() {
        None => Rewind::Needed,
        Some("start") => Rewind::Start,
        Some(text) => Rewind::Time(
            Timestamp::parse(text).filter(|_| text.contains(':')).ok_or_else(|| {
                ApiError::invalid("write `start`, or a time such as 2026-03-01T12:00:00Z")
                    .field("to")
            })?,
        ),
    };
    operate(&app, name, Operation::Rewind { lane: body.target, to }).await
}

async fn resume(app: App, Path(name): Path<String>, Json(body): Json<Resume>) -> Reply<Done> {
    operate(&app, name, Operation::Resume { lane: body.target }).await
}

async fn widen(app: App, Path(name): Path<String>, Json(body): Json<Widen>) -> Reply<Widened> {
    require_known(&app, &name)?;
    let kind = body.r#type.as_deref().map(parse_type).transpose();
    let kind = kind.map_err(|why| ApiError::invalid(why).field("type"))?;
    if body.column.is_some() != kind.is_some() {
        let missing = if kind.is_some() { "column" } else { "type" };
        return Err(ApiError::invalid("give both a column and its type, or neither").field(missing));
    }
    let config = app.config()?;
    let consumer = config.consumer(&name)?;
    let (lane, column) =
        (consumer.lane(Some(&body.target))?, body.column.as_deref().zip(kind.as_ref()));
    let plans = WideningPlan::of_lane(&config, &consumer, lane, column).await;
    let plans = plans.map_err(|failure| ApiError::conflict(failure.in_one_line()))?;
    let describe = |plan: &WideningPlan| {
        let label = plan.own.label(lane);
        plan.widenings().into_iter().map(move |change| format!("{label}: {change}"))
    };
    let changes = Vec::from_iter(plans.iter().flat_map(describe));
    let (replayed, done) = (plans.iter().map(|it| it.letters.len()).sum(), body.confirm.is_some());
    if body.confirm.is_some_and(|shown| shown != changes) {
        return Err(ApiError::conflict(
            "what would be widened has changed, so nothing was; look again",
        ));
    }
    if done {
        // On a task of its own, so that a client that hangs up cuts no rewrite.
        let work = tokio::spawn(async move {
            for plan in plans {
                plan.carry_out(&config, None).await?;
            }
            Ok::<_, ApiError>(())
        });
        work.await.map_err(forebay_node::Failure::runtime)??;
    }
    Ok(Json(Widened { changes, replayed, done }))
}
