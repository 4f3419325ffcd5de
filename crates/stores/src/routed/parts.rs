//! Shares a batch's messages out among their routes.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use forebay_core::{Batch, Fault, Outcome, Record, Rejection};
use forebay_rows::{Route, StoredSchema};

use super::Routing;

const DEFAULT_MAX_ROUTES: usize = 100;
/// A batch that would take more memory than this gives way to a smaller one.
const MAX_HELD_BYTES: usize = 256 << 20;

pub struct Part {
    pub route: Route,
    pub records: Vec<Record>,
}

pub struct Parts {
    /// By name. In that order every lane takes its locks, so that no two wait for each other.
    pub by_name: BTreeMap<String, Part>,
    /// The names of the routes of each message that has several.
    pub shared: HashMap<u64, Vec<String>>,
    /// What became of the messages that have no route.
    pub outcome: Outcome,
}

impl Routing {
    pub async fn share_out(&self, batch: &Batch, stored: &StoredSchema) -> Result<Parts, Fault> {
        let (mut by_name, mut shared, mut rejections) =
            (BTreeMap::new(), HashMap::new(), Vec::new());
        let (mut router, mut names, mut size_bytes) = (self.spec.router(batch), HashMap::new(), 0);
        let mut known: BTreeSet<String> = self.stored_names(stored).collect();
        while let Some(chunk) = router.next_chunk().await? {
            for (record, routes) in chunk {
                for &route in &routes {
                    names.entry(route).or_insert_with(|| self.template.fill(router.route(route)));
                }
                let own: Result<Vec<&String>, _> =
                    routes.iter().map(|it| names[it].as_ref()).collect();
                let own =
                    match own.map_err(Rejection::new).and_then(|own| self.admit(own, &mut known)) {
                        Ok(own) => own,
                        Err(rejection) => {
                            rejections.push((record.seq, rejection));
                            continue;
                        }
                    };
                size_bytes += record.message.size_bytes() + own.len() * size_of::<Record>();
                if own.len() > 1 {
                    shared.insert(record.seq, own.iter().map(|it| (*it).clone()).collect());
                }
                for (name, route) in own.into_iter().zip(routes) {
                    if !by_name.contains_key(name) {
                        by_name.insert(
                            name.clone(),
                            Part { route: router.route(route).clone(), records: Vec::new() },
                        );
                    }
                    by_name.get_mut(name).expect("it has been added").records.push(record.clone());
                }
            }
            if size_bytes > MAX_HELD_BYTES && batch.may_shrink() {
                return Err(Fault::retry("the batch is too large to share out").too_large());
            }
        }
        let mut outcome = router.finish();
        outcome.rejections.extend(rejections);
        Ok(Parts { by_name, shared, outcome })
    }

    /// Those of an earlier address do not count.
    fn stored_names(&self, stored: &StoredSchema) -> impl Iterator<Item = String> {
        let routes =
            stored.routes.iter().filter(|(name, it)| self.template.is_name_of(name, &it.route));
        routes.map(|(name, _)| name.clone())
    }

    fn admit<'a>(
        &self,
        names: Vec<&'a String>,
        known: &mut BTreeSet<String>,
    ) -> Result<Vec<&'a String>, Rejection> {
        let new: Vec<_> =
            names.iter().filter(|it| !known.contains(**it)).map(|it| (*it).clone()).collect();
        let max_routes = self.max_routes.unwrap_or(DEFAULT_MAX_ROUTES);
        if !new.is_empty() && known.len() + new.len() > max_routes {
            return Err(Rejection::new(format!(
                "a new value of `{}` would give the target more than its `max_routes` of {max_routes}; raise \
                 that, and replay this message",
                self.template.columns.join("`, `"),
            )));
        }
        known.extend(new);
        Ok(names)
    }
}
