//! Calls to `delta_kernel`, which is synchronous and reaches the store by itself.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use delta_kernel::arrow::json::LineDelimitedWriter;
use delta_kernel::engine::arrow_data::ArrowEngineData;
use delta_kernel::{Engine, EngineData, KernelError, KernelResult, Snapshot, SnapshotRef};
use delta_kernel_default_engine::DefaultEngineBuilder;
use delta_kernel_default_engine::executor::tokio::TokioMultiThreadExecutor;
use forebay_core::redact::{describe, without_secrets};
use forebay_core::{Fault, Mark};
use roaring::RoaringTreemap;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::actions::{
    Add, LiveFile, OFFSETS_TRANSACTION, Remove, mark_of, name_of, transaction_ids,
};
use super::vectors::file_of;
use crate::Folder;
use crate::lake::format::{Layout, refusal};

/// Its store starts at the table, since it would misread a `%` in the real path. With this scheme
/// it does not rely on the order of a listing.
pub(super) const ROOT: &str = "file:///";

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

    /// The last commit that has offsets.
    pub(super) async fn offsets_version(
        &self,
        snapshot: &SnapshotRef,
    ) -> Result<Option<u64>, Fault> {
        let snapshot = snapshot.clone();
        let found =
            self.call(move |engine| snapshot.get_app_id_version(OFFSETS_TRANSACTION, engine));
        Ok(found.await?.map(i64::unsigned_abs))
    }

    /// By name.
    pub(super) async fn files(
        &self,
        snapshot: &SnapshotRef,
        layout: Arc<Layout>,
    ) -> Result<HashMap<String, LiveFile>, Fault> {
        let scan = snapshot.clone().scan_builder().without_row_transforms();
        self.call(move |engine| {
            let mut files = HashMap::new();
            for chunk in scan.build()?.scan_metadata(engine)? {
                for row in rows_of::<ScanRow>(chunk?.scan_files.apply_selection_vector()?)? {
                    let partition_values = row.file_constant_values.partition_values;
                    let live = Add { partition_values, ..row.add }.into_live(&layout);
                    files.insert(live.file.name.clone(), live);
                }
            }
            Ok(files)
        })
        .await
    }

    /// When each data file or vector that the log remembers was last removed, by its name.
    pub(super) async fn tombstones(
        &self,
        snapshot: &SnapshotRef,
    ) -> Result<HashMap<String, i64>, Fault> {
        let snapshot = snapshot.clone();
        self.call(move |engine| {
            let schema = delta_kernel::actions::get_all_actions_schema().project(&["remove"])?;
            let mut found = HashMap::new();
            for chunk in snapshot.log_segment().read_actions(engine, schema)? {
                for RemoveRow { remove } in rows_of(chunk?.actions)? {
                    let Some(remove) = remove else { continue };
                    let vector = remove.deletion_vector.as_ref().and_then(file_of);
                    for name in vector.into_iter().chain([name_of(&remove.path)]) {
                        let last = found.entry(name).or_insert(0);
                        *last = remove.deletion_timestamp.unwrap_or(i64::MAX).max(*last);
                    }
                }
            }
            Ok(found)
        })
        .await
    }

    pub(super) async fn deleted_rows(
        &self,
        vector: Arc<DeletionVectorDescriptor>,
    ) -> Result<RoaringTreemap, Fault> {
        self.call(move |engine| vector.read(engine.storage_handler(), &ROOT.parse()?)).await
    }

    pub(super) async fn checkpoint(&self, snapshot: &SnapshotRef) -> Result<(), Fault> {
        let snapshot = snapshot.clone();
        self.call(move |engine| snapshot.checkpoint(engine, None).map(drop)).await
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ScanRow {
    #[serde(flatten)]
    add: Add,
    #[serde(default)]
    file_constant_values: ConstantValues,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConstantValues {
    partition_values: HashMap<String, Option<String>>,
}

#[derive(Deserialize)]
struct RemoveRow {
    remove: Option<Remove>,
}

/// By way of JSON, so that they are read as a commit's lines are.
fn rows_of<T: DeserializeOwned>(chunk: Box<dyn EngineData>) -> KernelResult<Vec<T>> {
    let mut writer = LineDelimitedWriter::new(Vec::new());
    writer.write(ArrowEngineData::try_from_engine_data(chunk)?.record_batch())?;
    let lines = writer.into_inner();
    Ok(serde_json::Deserializer::from_slice(&lines).into_iter().collect::<Result<_, _>>()?)
}
