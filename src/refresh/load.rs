//! A batch of ids to the data of their keys. That is one query, unless the rows or an error leave a doubt.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;

use super::matching::{Matched, match_rows};
use super::reader::id_of;
use super::{Keeper, Reader};
use crate::config::{Cache, Fetch};
use crate::key::{self, Id, IdKind};
use crate::problem::quote;
use crate::source::{Cell, Column, Fault, RowSink, Shape, SourceError, find_column};
use crate::value::{Encoder, Format, MAX_VALUE_BYTES};

/// A batch that turns out larger than this is read again in halves.
const MOST_BYTES: usize = 4 * MAX_VALUE_BYTES;

#[derive(Debug, Clone, PartialEq)]
pub enum Loaded {
    Row {
        data: Bytes,
        version: u32,
    },
    /// A query that succeeded had no row for it.
    Missing,
    /// `is_outdated`: the row was read, and cannot be written.
    Failed {
        reason: String,
        is_outdated: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Whole,
    /// The data is left empty.
    VersionOnly,
}

struct Row {
    id: Id,
    version: u32,
    fragment: Result<Range<usize>, String>,
}

/// Encodes rows as they arrive, into one buffer.
struct Collector<'a> {
    cache: &'a Cache,
    depth: Depth,
    columns: Vec<Column>,
    encoder: Option<Encoder<'a>>,
    id_columns: Vec<usize>,
    version_column: Option<usize>,
    buffer: Vec<u8>,
    rows: Vec<Row>,
}

impl RowSink for Collector<'_> {
    fn columns(&mut self, columns: Vec<Column>) -> Result<(), SourceError> {
        let find = |name: &String| {
            find_column(&columns, name).ok_or_else(|| SourceError::invalid(format!("the result has no column {name}")))
        };
        self.id_columns = self.cache.key.names().iter().map(find).collect::<Result<_, _>>()?;
        self.version_column = self.cache.version.as_ref().map(find).transpose()?;
        if self.depth == Depth::Whole {
            self.encoder = Some(
                Encoder::new(&self.cache.style, &columns)
                    .map_err(|(_, cause, remedy)| SourceError::invalid(format!("{cause}. {remedy}")))?,
            );
        }
        self.columns = columns;
        Ok(())
    }

    fn row(&mut self, cells: &[Cell]) -> Result<(), SourceError> {
        let id = id_of(self.id_columns.iter().map(|&column| &cells[column]));
        let id = id.ok_or_else(|| SourceError::new(Fault::Data, "a row's id is neither a number nor text"))?;
        let version = self
            .version_column
            .map(|column| &cells[column])
            .filter(|cell| **cell != Cell::Null)
            .map_or(0, |cell| (cell.digest() as u32).max(1));
        let start = self.buffer.len();
        let written = self.encoder.as_ref().map_or(Ok(()), |encoder| encoder.row(cells, &mut self.buffer));
        self.rows.push(Row { id, version, fragment: written.map(|()| start..self.buffer.len()) });
        if self.buffer.len() + self.rows.len() * size_of::<Row>() > MOST_BYTES {
            return Err(SourceError::new(Fault::Data, "the value is larger than the limit of 16 MiB"));
        }
        Ok(())
    }
}

impl Keeper {
    /// One result for each id. `instant` is the query's `:now`.
    pub(super) async fn load(
        &self,
        reader: &mut Reader<'_>,
        ids: &[impl AsRef<str>],
        instant: Timestamp,
        depth: Depth,
    ) -> Result<Vec<Loaded>, SourceError> {
        let mut results = vec![Loaded::Missing; ids.len()];
        let all: Vec<usize> = (0..ids.len()).collect();
        let mut pending: Vec<Vec<usize>> = all.chunks(reader.batch()).rev().map(<[usize]>::to_vec).collect();
        let is_text = self.space.kinds.iter().any(|kind| *kind != IdKind::Integer);
        while let Some(mut indexes) = pending.pop() {
            let asked: Vec<&str> = indexes.iter().map(|&index| ids[index].as_ref()).collect();
            let answered = match self.collect(reader, &asked, instant, depth).await {
                Ok(collector) => {
                    self.distribute(collector, &asked, |position, found| results[indexes[position]] = found)?
                }
                Err(error) if matches!(error.fault, Fault::Data | Fault::Rejected) => Err(error.message),
                Err(error) => return Err(error),
            };
            match (answered, &indexes[..]) {
                // A text id may have lost its row to another spelling in the same query.
                (Ok(()), _) if is_text => {
                    indexes.retain(|&index| results[index] == Loaded::Missing);
                    pending.extend((1..asked.len()).contains(&indexes.len()).then_some(indexes));
                }
                (Ok(()), _) => {}
                (Err(reason), &[index]) => results[index] = Loaded::Failed { reason, is_outdated: false },
                (Err(_), _) => pending.extend(indexes.chunks(indexes.len().div_ceil(2)).map(<[usize]>::to_vec)),
            }
        }
        let with_rows = ids.iter().zip(&results).filter(|(_, found)| matches!(found, Loaded::Row { .. }));
        self.bloom.lock().add(with_rows.map(|(id, _)| id.as_ref()));
        Ok(results)
    }

    /// Runs the query, and once more if the table has been altered since it was described.
    async fn collect(
        &self,
        reader: &mut Reader<'_>,
        ids: &[&str],
        instant: Timestamp,
        depth: Depth,
    ) -> Result<Collector<'_>, SourceError> {
        let shape = self.shape();
        let collected = self.collect_as(reader, &shape, ids, instant, depth).await;
        let names = |columns: &[Column]| columns.iter().map(|column| column.name.clone()).collect::<Vec<_>>();
        let may_be_altered = match &collected {
            Ok(collector) => {
                depth == Depth::Whole
                    && !collector.rows.is_empty()
                    && names(&collector.columns) != names(&shape.columns)
            }
            Err(error) => error.fault == Fault::Invalid,
        };
        if may_be_altered {
            let current = Arc::new(reader.describe_cache(&self.cache).await?);
            if current != shape {
                Encoder::new(&self.cache.style, &current.columns)
                    .map_err(|(_, cause, _)| SourceError::invalid(cause))?;
                *self.shape.lock() = current.clone();
                return self.collect_as(reader, &current, ids, instant, depth).await;
            }
        }
        collected
    }

    async fn collect_as(
        &self,
        reader: &mut Reader<'_>,
        shape: &Shape,
        ids: &[&str],
        instant: Timestamp,
        depth: Depth,
    ) -> Result<Collector<'_>, SourceError> {
        let cache = &*self.cache;
        let narrowed = match &cache.fetch {
            Fetch::Query(query) if depth == Depth::VersionOnly => {
                let mut wanted: Vec<usize> = cache
                    .key
                    .names()
                    .iter()
                    .chain(&cache.version)
                    .filter_map(|name| find_column(&shape.columns, name))
                    .collect();
                wanted.dedup();
                Some(
                    query.narrowed(
                        &wanted
                            .iter()
                            .map(|&column| reader.source.quote_name(&shape.columns[column].name))
                            .collect::<Vec<_>>(),
                    ),
                )
            }
            _ => None,
        };
        let (columns, encoder, id_columns, version_column) = Default::default();
        let buffer = Vec::with_capacity(if depth == Depth::Whole {
            (self.typical_bytes() * ids.len() * 9 / 8).min(1 << 20)
        } else {
            0
        });
        let mut collector = Collector {
            cache,
            depth,
            columns,
            encoder,
            id_columns,
            version_column,
            buffer,
            rows: Vec::with_capacity(ids.len()),
        };
        reader.rows(cache, narrowed.as_ref(), shape, ids, instant, &mut collector).await?;
        Ok(collector)
    }

    /// Gives `put` the position and result of each id that has rows. The inner error is a reason to try fewer ids.
    fn distribute(
        &self,
        collector: Collector,
        ids: &[&str],
        mut put: impl FnMut(usize, Loaded),
    ) -> Result<Result<(), String>, SourceError> {
        let Collector { rows, buffer, encoder, .. } = collector;
        let several_rows = !matches!(self.cache.style.format, Format::Json | Format::Raw);
        let owners = match match_rows(
            ids,
            &rows.iter().map(|row| row.id.as_str()).collect::<Vec<_>>(),
            &self.space.kinds,
            several_rows,
        ) {
            Matched::Owners(owners) => owners,
            Matched::Ambiguous => return Ok(Err("its row cannot be told from another's".into())),
            Matched::Stray(row) => {
                let reason = format!(
                    "the query returned a row for {}, which was not asked for. Select by the key's own column",
                    quote(&key::show(&rows[row].id))
                );
                return if ids.len() > 1 { Err(SourceError::invalid(reason)) } else { Ok(Err(reason)) };
            }
        };
        let buffer = Bytes::from(buffer);
        let mut order: Vec<usize> = (0..rows.len()).collect();
        order.sort_by_key(|&row| owners[row]);
        let (mut example, mut fragments) = (None, Vec::new());
        for own in order.chunk_by(|&a, &b| owners[a] == owners[b]) {
            // Summed, because a narrowed query need not keep the rows' order.
            let versions = own.iter().map(|&row| Some(rows[row].version).filter(|&version| version != 0));
            let version = versions.reduce(|a, b| Some(a?.wrapping_add(b?))).flatten().unwrap_or(0);
            fragments.clear();
            let data =
                own.iter().try_for_each(|&row| rows[row].fragment.clone().map(|range| fragments.push(&buffer[range])));
            let data =
                data.and_then(|()| encoder.as_ref().map_or(Ok(Default::default()), |encoder| encoder.data(&fragments)));
            let data = data.map(|data| match data {
                Cow::Borrowed(data) => buffer.slice_ref(data),
                Cow::Owned(data) => data.into(),
            });
            if example.is_none() {
                example = data.clone().ok();
            }
            let failed = |reason| Loaded::Failed { reason, is_outdated: true };
            put(owners[own[0]], data.map_or_else(failed, |data| Loaded::Row { data, version }));
        }
        if encoder.is_some() {
            self.learn_size(buffer.len(), ids.len(), example.as_ref());
        }
        Ok(Ok(()))
    }
}
