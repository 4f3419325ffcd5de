//! Calls to `delta_kernel`, which is synchronous and reaches the store by itself.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use delta_kernel::engine::arrow_data::ArrowEngineData;
use delta_kernel::scan::state::ScanFile;
use delta_kernel::{Engine, KernelError, KernelResult, Snapshot, SnapshotRef};
use delta_kernel_default_engine::DefaultEngineBuilder;
use delta_kernel_default_engine::executor::tokio::TokioMultiThreadExecutor;
use forebay_core::redact::{describe, without_secrets};
use forebay_core::{Fault, Mark};

use super::actions::{mark_of, name_of, transaction_ids};
use crate::Folder;
use crate::lake::format::refusal;

/// Its store starts at the table, since it would misread a `%` in the real path. With this scheme
/// it does not rely on the order of a listing.
const ROOT: &str = "file:///";

/// The kernel panics if its runtime shuts down during a call, so it has one that never does.
static EXECUTOR: LazyLock<KernelResult<Arc<TokioMultiThreadExecutor>>> =
    LazyLock::new(|| TokioMultiThreadExecutor::new_owned_runtime(Some(1), None).map(Arc::new));

pub(super) struct Kernel {
    engine: Arc<dyn Engine>,
    label: String,
    secrets: Arc<[String]>,
}

impl Kernel {
    pub(super) fn new(folder: &dyn Folder) -> Result<Self, Fault> {
        let client = folder.client()?;
        let executor = EXECUTOR.as_ref().map_err(|it| Fault::halt(it.to_string()))?;
        let engine =
            DefaultEngineBuilder::new(client.store).with_task_executor(executor.clone()).build();
        Ok(Self { engine: Arc::new(engine), label: folder.location(), secrets: client.secrets })
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Engine) -> KernelResult<T> + Send + 'static,
    ) -> Result<T, Fault> {
        let engine = self.engine.clone();
        let done = tokio::task::spawn_blocking(move || work(&*engine)).await;
        let mut error = match done.unwrap_or_else(|it| Err(KernelError::generic(it))) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        while let KernelError::Backtraced { source, .. } = error {
            error = *source;
        }
        let (label, detail) = (&self.label, without_secrets(&describe(&error), &self.secrets));
        Err(match error {
            KernelError::Unsupported(_) | KernelError::InvalidProtocol(_) => {
                refusal(label, &format!("a newer protocol ({detail})"))
            }
            _ => Fault::retry(format!("cannot use the log of {label}: {detail}")),
        })
    }

    /// The newest, unless a version is given.
    pub(super) async fn snapshot(&self, version: Option<u64>) -> Result<SnapshotRef, Fault> {
        let builder = Snapshot::builder_for(ROOT);
        let builder = version.into_iter().fold(builder, |builder, it| builder.at_version(it));
        self.call(|engine| builder.build(engine)).await
    }

    /// With the version of its commit.
    pub(super) async fn mark(
        &self,
        snapshot: &SnapshotRef,
        stream: &str,
    ) -> Result<Option<(Mark, u64)>, Fault> {
        let (snapshot, stream) = (snapshot.clone(), stream.to_owned());
        self.call(move |engine| {
            let mut numbers = [None; 4];
            for (number, id) in numbers.iter_mut().zip(transaction_ids(&stream)) {
                *number = snapshot.get_app_id_version(&id, engine)?;
                if number.is_none() {
                    break;
                }
            }
            Ok(mark_of(&stream, numbers))
        })
        .await
    }

    pub(super) async fn files(&self, snapshot: &SnapshotRef) -> Result<Vec<ScanFile>, Fault> {
        let scan = snapshot.clone().scan_builder().without_row_transforms();
        self.call(|engine| {
            let mut chunks = scan.build()?.scan_metadata(engine)?;
            chunks.try_fold(Vec::new(), |files, chunk| chunk?.visit_scan_files(files, Vec::push))
        })
        .await
    }

    /// When each file that the log remembers was last removed, by its name.
    pub(super) async fn tombstones(
        &self,
        snapshot: &SnapshotRef,
    ) -> Result<HashMap<String, i64>, Fault> {
        let snapshot = snapshot.clone();
        self.call(move |engine| {
            let schema = delta_kernel::actions::get_all_actions_schema().project(&["remove"])?;
            let mut found = HashMap::new();
            for chunk in snapshot.log_segment().read_actions(engine, schema)? {
                let chunk = ArrowEngineData::try_from_engine_data(chunk?.actions)?;
                let removes = chunk.record_batch().column(0).as_struct();
                let column = |name| {
                    removes.column_by_name(name).ok_or_else(|| KernelError::missing_column(name))
                };
                let (paths, times) =
                    (column("path")?.as_string::<i32>(), column("deletionTimestamp")?);
                for (row, time) in times.as_primitive::<Int64Type>().iter().enumerate() {
                    if removes.is_valid(row) && paths.is_valid(row) {
                        let last = found.entry(name_of(paths.value(row))).or_insert(0);
                        *last = time.unwrap_or(i64::MAX).max(*last);
                    }
                }
            }
            Ok(found)
        })
        .await
    }

    pub(super) async fn checkpoint(&self, snapshot: &SnapshotRef) -> Result<(), Fault> {
        let snapshot = snapshot.clone();
        self.call(move |engine| snapshot.checkpoint(engine, None).map(drop)).await
    }
}
