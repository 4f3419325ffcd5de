//! One parsing for the lanes that shape the same chunk, each in its own way.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use forebay_core::{Batch, Recent};

use super::documents::Documents;
use super::failures::Failures;
use super::settings::Shaping;
use super::source::{Reading, Source};
use crate::sharing::Bodies;
use crate::spec::Spec;
use crate::tape::Tape;

/// How many times its bodies a tape takes as a rule. One of twice that is not kept for other lanes.
const USUAL_GROWTH: usize = 8;

pub(super) struct SharedDocuments(Recent<Bodies, Arc<(Documents, Failures)>>);

impl SharedDocuments {
    /// `None` for a lane whose documents depend on more than the bodies.
    pub(super) fn join(
        spec: &Spec,
        shaping: &Shaping,
        source: &Source,
        batch: &Batch,
    ) -> Option<Self> {
        let commons = batch.commons().filter(|_| matches!(source, Source::Inferred(_)))?;
        if spec.reads_whole() || spec.reads_types || shaping.changes.is_some() {
            return None;
        }
        Some(Self(commons.join(&format!("{}{:?}", spec.reading_settings, shaping.needed))))
    }

    /// [`Source::read`], unless another lane has done just that.
    pub(super) fn take_or_read(&self, source: &mut Source, reading: &mut Reading<'_>) {
        let size_bytes = USUAL_GROWTH * Bodies::size_bytes(reading.records);
        let vacancy = match self.0.look_up(size_bytes, || Bodies::of(reading.records)) {
            Ok(read) => {
                let own = std::mem::take(&mut reading.documents.tape.own);
                reading.documents.clone_from(&read.0);
                // Its room is for when this lane is the first at a chunk.
                reading.documents.tape.own = own;
                return reading.failures.clone_from(&read.1);
            }
            Err(vacancy) => vacancy,
        };
        let count = reading.records.len();
        source.read(reading);
        let Reading { records, documents, failures, .. } = reading;
        // A row has its writer's type as this lane's shaping leaves it.
        let is_typed = documents.rows.iter().any(|it| it.writer_type.is_some());
        if !is_typed && records.len() == count && documents.tape.size_bytes() <= 2 * size_bytes {
            vacancy.fill(|| {
                documents.tape.lend();
                Arc::new((documents.clone(), failures.clone()))
            });
        }
    }
}

/// A tape that lanes can read together. One that writes to it gets a copy.
#[derive(Clone, Default)]
pub(super) struct LentTape {
    own: Tape,
    /// While there is one, `own` is empty.
    lent: Option<Arc<Tape>>,
}

impl LentTape {
    fn lend(&mut self) {
        // What is kept for other lanes counts by its content, and this one may have held a `select`.
        self.own.trim();
        let next = Tape::sized_like(&self.own);
        self.lent = Some(Arc::new(std::mem::replace(&mut self.own, next)));
    }

    pub(super) fn clear(&mut self) {
        self.lent = None;
        self.own.release_if_large();
        self.own.clear();
    }

    #[cold]
    fn copy_lent(&mut self) {
        self.own = self.lent.take().map(Arc::unwrap_or_clone).unwrap_or_default();
    }
}

impl Deref for LentTape {
    type Target = Tape;

    #[inline(always)]
    fn deref(&self) -> &Tape {
        self.lent.as_deref().unwrap_or(&self.own)
    }
}

impl DerefMut for LentTape {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Tape {
        if self.lent.is_some() {
            self.copy_lent();
        }
        &mut self.own
    }
}
