//! What `forebay schema widen` would change for one lane, and making that change.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use forebay_core::engine::{DeadLetter, LaneCommand};
use forebay_core::{Batch, Fault, Record};
use forebay_rows::types::Type;
use forebay_rows::{Rows, StoredSchema, TableSchema, Widening};
use forebay_stores::Survey;
use forebay_stores::changelog::PrivateKey;
use serde::{Deserialize, Serialize};

use super::LaneTable;
use crate::config::{Config, ConsumerConfig, LaneConfig};
use crate::runtime::{Operation, Request, Selection};
use crate::{Failure, sample};

/// Dead letters are decoded this many bytes at a time.
const LETTERS_BYTES: usize = 8 << 20;

pub struct WideningPlan {
    consumer: String,
    pub lane: String,
    pub own: LaneTable,
    /// The target's schema as it is, and as it is to be.
    target: Option<(TableSchema, TableSchema)>,
    /// The same for columns that only the lane keeps.
    decoder: Option<(TableSchema, TableSchema)>,
    /// The ids of the dead letters that would then fit.
    pub letters: Vec<u64>,
}

/// A change to the schema that a lane keeps.
#[derive(Clone, Serialize, Deserialize)]
pub struct LaneWidening {
    before: TableSchema,
    wider: TableSchema,
    /// Whether these are its target's columns, and not its decoder's.
    is_table: bool,
    is_xml: bool,
    route: Option<String>,
}

impl LaneWidening {
    pub(crate) fn command(&self) -> LaneCommand {
        let change = self.clone();
        LaneCommand::EditTargetState(Arc::new(move |state| {
            change.apply(state, change.route.as_deref()).map_err(|it| it.message)
        }))
    }

    fn apply(&self, state: &[u8], route: Option<&str>) -> Result<Vec<u8>, Fault> {
        let mut stored = StoredSchema::read(state)?;
        if let Some(own) = route.and_then(|name| stored.routes.get_mut(name)) {
            own.schema =
                String::from_utf8_lossy(&self.apply(own.schema.as_bytes(), None)?).into_owned();
        } else if let Some(schema) =
            if self.is_table { stored.table_mut() } else { Some(&mut stored.columns) }
        {
            schema.take_widenings(&self.before, &self.wider, self.is_xml);
        }
        Ok(stored.to_bytes())
    }
}

impl WideningPlan {
    /// One for the lane's target, or for each of its routes. Without a `column` and its type, it
    /// is what the config and the lane's dead letters need.
    pub async fn of_lane(
        config: &Config,
        consumer: &ConsumerConfig,
        lane: &LaneConfig,
        column: Option<(&str, &Type)>,
    ) -> Result<Vec<Self>, Failure> {
        let mut plans = Vec::new();
        for table in LaneTable::all(config, consumer, lane)? {
            plans.push(Self::new(config, consumer, (lane, table), column).await?);
        }
        // A message may need several routes, so it is replayed once, after the last.
        let letters = BTreeSet::from_iter(plans.iter_mut().flat_map(|it| it.letters.drain(..)));
        plans.last_mut().into_iter().for_each(|last| last.letters.extend(&letters));
        Ok(plans)
    }

    async fn new(
        config: &Config,
        consumer: &ConsumerConfig,
        (lane, own): (&LaneConfig, LaneTable),
        column: Option<(&str, &Type)>,
    ) -> Result<Self, Failure> {
        if own.is_for_spark {
            return Err(Failure::usage(format!(
                "Spark has been given the columns of `{}`, and they cannot change; declare a `schema` \
                 that reads the value under a new name, or add another target",
                lane.name
            )));
        }
        let twice = |schema: TableSchema| (schema.clone(), schema);
        let mut target = match &own.table {
            Some(table) => Some(twice(table.schema(&own.stored, Survey::Everything).await?)),
            None => None,
        };
        let has_own = target.is_none() || own.spec.is_reshaped();
        let mut decoder = has_own.then(|| twice(own.spec.columns_in(&own.stored)));
        let (name, is_xml) = (&lane.name, own.spec.is_xml());
        let refused = |why: String| Failure::usage(format!("cannot widen `{name}`: {why}"));
        match (column, &mut target, &mut decoder) {
            // Routes have columns of their own.
            (Some((path, _)), Some((_, schema)), _)
            | (Some((path, _)), None, Some((_, schema)))
                if own.route.is_some()
                    && path.split('.').chain([path]).all(|it| schema.column(it).is_none()) => {}
            (Some((path, kind)), Some((_, wider)), _)
            | (Some((path, kind)), None, Some((_, wider))) => {
                wider.widen(path, kind, is_xml).map_err(refused)?;
            }
            (None, Some((_, wider)), _) => {
                own.spec.widen_to_declared(wider).map_err(|it| refused(it.to_string()))?;
            }
            _ => {}
        }
        let (name, lane_name) = (consumer.name.clone(), lane.name.clone());
        let mut plan =
            Self { consumer: name, lane: lane_name, own, target, decoder, letters: Vec::new() };
        plan.try_letters(config, consumer, lane, column.is_none()).await?;
        Ok(plan)
    }

    pub fn widenings(&self) -> Vec<Widening> {
        self.target
            .iter()
            .chain(&self.decoder)
            .flat_map(|(before, wider)| before.widenings(wider))
            .collect()
    }

    /// Finds the dead letters that the wider schema takes. With `follows`, they widen it further.
    async fn try_letters(
        &mut self,
        config: &Config,
        consumer: &ConsumerConfig,
        lane: &LaneConfig,
        follows: bool,
    ) -> Result<(), Failure> {
        let snapshot = config.folder.snapshot(&consumer.name)?;
        let Some(snapshot) = snapshot.filter(|it| it.lane_names().contains(&lane.name)) else {
            return Ok(());
        };
        let (mut letters, mut fitting) =
            (snapshot.dead_letters(&lane.name, 0..u64::MAX)?.peekable(), Vec::new());
        while letters.peek().is_some() {
            let (mut records, mut columns, mut size_bytes) = (Vec::new(), Vec::new(), 0);
            while size_bytes < LETTERS_BYTES
                && let Some(letter) = letters.next()
            {
                let DeadLetter { id, rejection, record, .. } = letter?;
                let Some(column) = rejection.column else { continue };
                size_bytes += size_of::<Record>() + record.message.size_bytes();
                records.push(Record::new(id, record.received_at, record.message, record.defect));
                columns.push((id, column.to_lowercase()));
            }
            let batch = sample::batch_of(records).with_preprocessor(consumer.preprocessor(lane));
            let taken = self.decode(batch, follows).await?;
            fitting.extend(columns.into_iter().filter(|(id, _)| taken.contains(id)));
        }
        // Without a change, this finishes a command that broke off.
        let widened: HashSet<_> =
            self.widenings().iter().map(|it| it.column.to_lowercase()).collect();
        fitting.retain(|(_, column)| widened.is_empty() || widened.contains(column));
        self.letters = fitting.into_iter().map(|(id, _)| id).collect();
        Ok(())
    }

    /// Gives the numbers of the messages that then give rows.
    async fn decode(&mut self, batch: Batch, follows: bool) -> Result<HashSet<u64>, Failure> {
        let Some((_, wider)) = self.decoder.as_mut().or(self.target.as_mut()) else {
            return Ok(HashSet::new());
        };
        let mut schema = wider.clone();
        if follows {
            schema.thaw();
        } else {
            schema.freeze("it was not chosen");
        }
        let mut pipeline = self.own.pipeline(&batch, Some(schema));
        let mut taken = HashSet::new();
        let on_rows = |rows: Rows| {
            taken.extend(rows.seqs);
            Ok(())
        };
        sample::drain(&mut pipeline, &batch, on_rows).await?;
        if follows {
            *wider = pipeline.table().clone();
        }
        Ok(taken)
    }

    /// Widens the schema, rewrites the target, and replays the dead letters. It can be run again if
    /// it breaks off.
    pub async fn carry_out(self, config: &Config, key: Option<PrivateKey>) -> Result<(), Failure> {
        let ask = async |operation| {
            Request::Operate(self.consumer.clone(), operation).carry_out(config).await
        };
        let is_kept_by_lane = self.own.table.as_ref().is_some_and(|it| it.is_kept_by_lane());
        if is_kept_by_lane && key.is_none() {
            return Err(Failure::usage(format!(
                "`{}` is encrypted; give --private-key FILE",
                self.lane
            )));
        }
        let in_lane = [
            (self.decoder.as_ref(), false),
            (self.target.as_ref().filter(|_| is_kept_by_lane), true),
        ];
        for (schemas, is_table) in in_lane {
            let Some((before, wider)) =
                schemas.filter(|it| !it.0.widenings(&it.1).is_empty()).cloned()
            else {
                continue;
            };
            let change = LaneWidening {
                before,
                wider,
                is_table,
                is_xml: self.own.spec.is_xml(),
                route: self.own.route.clone(),
            };
            ask(Operation::Widen { lane: self.lane.clone(), change: Box::new(change) }).await?;
        }
        if let Some((table, (before, wider))) = self.own.table.as_ref().zip(self.target.as_ref()) {
            table.widen(&self.own.stored, (before, wider), key).await?;
        }
        if !self.letters.is_empty() {
            let (lane, ids) = (Some(self.lane.clone()), Some(self.letters.clone()));
            ask(Operation::Replay(Selection { lane, ids })).await?;
        }
        Ok(())
    }
}
