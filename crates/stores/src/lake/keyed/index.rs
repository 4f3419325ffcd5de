//! Where each key's row is. It follows the table by reading the files that it has not seen.
//!
//! A batch's own changes are a draft, which counts until it is committed or the next batch begins.

use std::collections::{BTreeMap, HashMap, HashSet};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use forebay_core::{Fault, blocking};
use forebay_rows::keyed::{Newest, Version};
use roaring::RoaringBitmap;

use super::deleted_keys::DeletedKeys;
use super::places::{Found, Place, Places};
use crate::key_hash::KeyHash;
use crate::lake::columns::{Column, place_of};
use crate::lake::deletes::{Deletion, deleted_rows};
use crate::lake::format::{DataFile, NewFile, View};
use crate::lake::names::FileNames;
use crate::lake::partition::Partition;
use crate::lake::reader::ColumnReader;
use crate::lake::table::Epoch;

#[derive(Default)]
pub(in crate::lake) struct KeyIndex {
    /// The table's id and its key.
    subject: (String, Option<Vec<String>>),
    epoch: Option<Epoch>,
    files: BTreeMap<u32, Indexed>,
    numbers: HashMap<String, u32>,
    next_number: u32,
    /// Some lead to rows that are gone.
    places: Places,
    /// The further rows of keys that another program has written twice.
    twins: HashMap<KeyHash, Vec<Place>>,
    draft: Places,
    pub(super) deleted_keys: DeletedKeys,
}

pub(super) struct Indexed {
    pub(super) file: DataFile,
    /// Of its rows' versions.
    pub(super) newest: Newest,
    deleted: RoaringBitmap,
    deleted_in_draft: RoaringBitmap,
    /// Whether `deleted` has rows that `file` does not list yet. A restore may bring those back.
    is_ahead: bool,
    is_draft: bool,
}

impl Indexed {
    fn new(file: DataFile, deleted: RoaringBitmap, is_draft: bool) -> Self {
        let (newest, deleted_in_draft, is_ahead) = Default::default();
        Self { file, newest, deleted, deleted_in_draft, is_ahead, is_draft }
    }

    fn has(&self, row: u32) -> bool {
        !self.deleted.contains(row) && !self.deleted_in_draft.contains(row)
    }

    pub(super) fn live_rows(&self) -> RoaringBitmap {
        let mut rows = RoaringBitmap::new();
        rows.insert_range(0..self.file.rows as u32);
        rows - &self.deleted - &self.deleted_in_draft
    }
}

/// `None` for a row that another program wrote.
pub(super) fn versions_in(column: &ArrayRef) -> impl Iterator<Item = Option<Version>> {
    column.as_binary::<i32>().iter().map(|it| Version::read(it?))
}

impl KeyIndex {
    /// Drops any draft, and learns of the table's `files`, which were listed after `epoch` began.
    pub(super) async fn follow(
        &mut self,
        (view, names): (&View, &FileNames),
        mut files: Vec<DataFile>,
        epoch: Epoch,
    ) -> Result<(), Fault> {
        let subject = (view.layout.table_id.clone(), view.layout.key.clone());
        if self.subject != subject {
            *self = Self { subject, ..Self::default() };
        }
        let has_others = self.epoch.take() != Some(epoch);
        self.deleted_keys.follow(view, names, has_others).await?;
        self.draft = Places::default();
        let live: HashSet<_> = files.iter().map(|it| &it.name).collect();
        self.files.retain(|_, it| !it.is_draft && live.contains(&it.file.name));
        self.numbers.retain(|_, number| self.files.contains_key(number));
        files.retain(|file| {
            let Some(known) = self.numbers.get(&file.name).and_then(|it| self.files.get_mut(it))
            else {
                return true;
            };
            known.deleted_in_draft.clear();
            // We know which rows our own commits have deleted.
            if !has_others {
                (known.file.deletes, known.is_ahead) = (file.deletes.clone(), false);
            }
            known.is_ahead || known.file.deletes != file.deletes
        });
        files.sort_by_cached_key(|it| FileNames::parse(&it.name).map(|it| it.batch));
        let (deleted, mut unread) = (deleted_rows(view, &files).await?, Vec::new());
        for (file, deleted) in files.into_iter().zip(deleted) {
            match self.numbers.get(&file.name).and_then(|it| self.files.get_mut(it)) {
                Some(known) if known.deleted.is_subset(&deleted) => {
                    (known.file.deletes, known.deleted, known.is_ahead) =
                        (file.deletes, deleted, false);
                }
                _ => {
                    self.numbers.remove(&file.name).map(|it| self.files.remove(&it));
                    unread.push(Indexed::new(file, deleted, false));
                }
            }
        }
        blocking(|| self.forget_dead_places(&unread));
        for indexed in unread {
            self.read(view, indexed).await?;
        }
        self.epoch = Some(epoch);
        Ok(())
    }

    fn forget_dead_places(&mut self, unread: &[Indexed]) {
        let rows = |it: &Indexed| it.file.rows.saturating_sub(it.deleted.len());
        let live_count: u64 = self.files.values().chain(unread).map(rows).sum();
        let files = &self.files;
        let is_live = |place: Place| files.get(&place.file).is_some_and(|it| it.has(place.row));
        if self.places.len() as u64 > live_count + live_count / 4 {
            self.places.retain(is_live);
            self.twins.retain(|_, places| places.iter().any(|it| is_live(*it)));
        }
    }

    async fn read(&mut self, view: &View, mut indexed: Indexed) -> Result<(), Fault> {
        let (number, key) = (self.take_number(), view.layout.key.clone().unwrap_or_default());
        let all = &view.layout.columns;
        let of_key = key.iter().filter_map(|it| Some(&all[place_of(all, it)?]));
        let columns: Vec<Column> =
            view.layout.version_column().into_iter().chain(of_key).cloned().collect();
        let (file, mut row_count, mut found) = (indexed.file.clone(), 0, Found::new());
        let mut reader = ColumnReader::open(view, &file, &columns, None).await?;
        while let Some(rows) = reader.next_chunk().await? {
            let keys = blocking(|| KeyHash::of_rows(&rows, &key))?;
            let is_live = |row: &u32| !indexed.deleted.contains(*row);
            let numbered = (row_count..).zip(keys).filter(|it| is_live(&it.0));
            numbered.for_each(|(row, key)| found.push(key, Place { file: number, row }));
            // A deleted row's version only loosens the bound.
            versions_in(rows.column(0)).flatten().for_each(|it| indexed.newest.add(&it));
            row_count += rows.column(0).len() as u32;
            if found.is_full() {
                blocking(|| self.insert_all(number, &mut found));
            }
        }
        blocking(|| self.insert_all(number, &mut found));
        indexed.file.rows = row_count.into();
        self.numbers.insert(file.name, number);
        self.files.insert(number, indexed);
        Ok(())
    }

    /// The rows are of the file that is being read.
    fn insert_all(&mut self, file: u32, found: &mut Found) {
        for (key, earlier) in self.places.insert_all(found) {
            if earlier.file == file || self.is_live(earlier) {
                self.twins.entry(key).or_default().push(earlier);
            }
        }
    }

    fn take_number(&mut self) -> u32 {
        self.next_number += 1;
        self.next_number
    }

    fn is_live(&self, place: Place) -> bool {
        self.files.get(&place.file).is_some_and(|it| it.has(place.row))
    }

    pub(super) fn file(&self, number: u32) -> &Indexed {
        &self.files[&number]
    }

    pub(super) fn file_numbers(&self) -> Vec<u32> {
        self.files.keys().copied().collect()
    }

    pub(super) fn find(&self, key: KeyHash) -> Option<Place> {
        let is_live = |it: &Place| self.is_live(*it);
        match self.draft.get(key) {
            Some(place) => Some(place).filter(is_live),
            None => self
                .places
                .get(key)
                .filter(is_live)
                .or_else(|| self.twins.get(&key).into_iter().flatten().copied().rfind(is_live)),
        }
    }

    /// Deletes the row that was [found](Self::find) for a key, and any twins.
    pub(super) fn delete(&mut self, key: KeyHash, found: Place) {
        for place in self.twins.get(&key).into_iter().flatten().chain([&found]) {
            if let Some(file) = self.files.get_mut(&place.file).filter(|it| it.has(place.row)) {
                file.deleted_in_draft.insert(place.row);
            }
        }
    }

    /// The rows must be live.
    pub(super) fn delete_rows(&mut self, number: u32, rows: RoaringBitmap) {
        self.files.get_mut(&number).expect("it is indexed").deleted_in_draft |= rows;
    }

    /// Notes rows that have been written to the end of a new file.
    pub(super) fn append<'a>(
        &mut self,
        (name, partition): (String, &Partition),
        rows: impl Iterator<Item = (KeyHash, Option<&'a Version>)>,
    ) {
        if !self.numbers.contains_key(&name) {
            let (number, partition) = (self.take_number(), partition.clone());
            let file =
                DataFile { name: name.clone(), size_bytes: 0, rows: 0, partition, deletes: None };
            self.files.insert(number, Indexed::new(file, RoaringBitmap::new(), true));
            self.numbers.insert(name.clone(), number);
        }
        let number = self.numbers[&name];
        let indexed = self.files.get_mut(&number).expect("it is indexed");
        for (key, version) in rows {
            self.draft.insert(key, Place { file: number, row: indexed.file.rows as u32 });
            indexed.file.rows += 1;
            version.iter().for_each(|it| indexed.newest.add(it));
        }
    }

    /// The files that the draft empties, and what it deletes in others. The new ones that it has
    /// emptied are taken out of `added`.
    pub(super) fn draft_deletes(&self, added: &mut Vec<NewFile>) -> (Vec<DataFile>, Vec<Deletion>) {
        let (mut removed, mut deleted, mut needless) = (Vec::new(), Vec::new(), HashSet::new());
        for indexed in self.files.values().filter(|it| !it.deleted_in_draft.is_empty()) {
            let (file, new) = (indexed.file.clone(), indexed.deleted_in_draft.clone());
            let all = &indexed.deleted | &new;
            match (all.len() == file.rows, indexed.is_draft) {
                (true, true) => _ = needless.insert(file.name),
                (true, false) => removed.push(file),
                (false, _) => deleted.push(Deletion { file, new, all }),
            }
        }
        added.retain(|it| !needless.contains(&it.file.name));
        (removed, deleted)
    }

    pub(super) fn commit_draft(&mut self, added: &[NewFile]) {
        for indexed in self.files.values_mut() {
            indexed.is_ahead |= !indexed.deleted_in_draft.is_empty();
            indexed.deleted |= std::mem::take(&mut indexed.deleted_in_draft);
        }
        for NewFile { file, .. } in added {
            let indexed = self.files.get_mut(&self.numbers[&file.name]).expect("it is indexed");
            (indexed.file, indexed.is_draft) = (file.clone(), false);
        }
        self.places.absorb(std::mem::take(&mut self.draft));
        self.deleted_keys.commit_draft();
    }

    pub(in crate::lake) async fn compact_deleted_keys(
        &mut self,
        view: &View,
        names: &FileNames,
    ) -> Result<(), Fault> {
        self.deleted_keys.compact(view, names).await
    }
}
