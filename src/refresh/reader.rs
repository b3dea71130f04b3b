//! The one way to a source: every query passes through a reader, which takes the budget and a worker for it.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::OwnedSemaphorePermit;

use super::Station;
use super::budget::Ticket;
use crate::config::{Cache, Fetch};
use crate::key::{Id, KeySpace, SEPARATOR};
use crate::source::{self, Cell, Fault, Lag, Query, Request, RowSink, Session, Shape, Source, SourceError};
use crate::time::{self, MINUTE, Millis, SECOND};

pub struct Reader<'a> {
    station: &'a Station,
    pub source: Arc<Source>,
    ticket: Option<Ticket>,
    worker: Option<(Session, OwnedSemaphorePermit)>,
    /// A query was sent and has not answered: its ids, and until when the server may be running it.
    unanswered: Option<(usize, Millis)>,
}

impl<'a> Reader<'a> {
    pub fn new(station: &'a Station) -> Self {
        Self::on(station, station.source())
    }

    /// Reads from settings that are not in force yet, within the budget that is.
    pub fn on(station: &'a Station, source: Arc<Source>) -> Self {
        Self { station, source, ticket: None, worker: None, unanswered: None }
    }

    pub(super) fn with_ticket(mut self, ticket: Ticket) -> Self {
        self.ticket = Some(ticket);
        self
    }

    pub fn batch(&self) -> usize {
        self.station.budget.limits().batch
    }

    /// Makes sure that `ids` can be read without waiting for budget.
    pub async fn afford(&mut self, ids: usize) {
        if self.ticket.as_ref().map_or(0, Ticket::left) < ids {
            self.release();
            self.ticket = Some(self.station.budget.reserve(ids).await);
        }
    }

    /// Gives back the worker, and keeps the budget.
    pub(super) fn lend_worker(&mut self) {
        self.worker = None;
    }

    /// Gives back the worker and what is left of the budget.
    pub fn release(&mut self) {
        let (mut ticket, worker) = (self.ticket.take(), self.worker.take());
        if let Some((ids, until)) = self.unanswered.take() {
            ticket.iter_mut().for_each(|ticket| ticket.spend(ids));
            tokio::spawn(async move {
                time::sleep(until - time::now()).await;
                drop(worker);
            });
        }
    }

    async fn run<T>(
        &mut self,
        ids: Option<usize>,
        timeout: Millis,
        work: impl AsyncFnOnce(&mut Session) -> Result<T, SourceError>,
    ) -> Result<T, SourceError> {
        let count = ids.unwrap_or(0);
        self.afford(count).await;
        let (session, _) = match &mut self.worker {
            Some(worker) => worker,
            None => {
                let permit = self.station.budget.worker().await;
                let session =
                    self.source.session().await.inspect_err(|error| self.station.record(None, 0, Some(error)))?;
                self.worker.insert((session, permit))
            }
        };
        let started = time::now();
        self.unanswered = Some((count, started + timeout));
        let result = work(session).await;
        self.station.record(ids, time::now() - started, result.as_ref().err());
        if result.as_ref().err().is_none_or(|error| error.fault != Fault::Lost) {
            self.unanswered = None;
            self.ticket.iter_mut().for_each(|ticket| ticket.spend(count));
        }
        match &result {
            Err(error) if error.fault == Fault::Lost => self.release(),
            Err(_) => self.worker = None,
            Ok(_) => {}
        }
        result
    }

    /// One query for a batch of ids. `narrowed` replaces the cache's own query.
    pub(super) async fn rows(
        &mut self,
        cache: &Cache,
        narrowed: Option<&Query>,
        shape: &Shape,
        ids: &[&str],
        instant: Timestamp,
        sink: &mut dyn RowSink,
    ) -> Result<(), SourceError> {
        let timeout = self.source.settings.timeout;
        self.run(Some(ids.len()), timeout, async |session| match &cache.fetch {
            Fetch::Query(query) => {
                session.read(&Request { query: narrowed.unwrap_or(query), shape, ids, instant, timeout }, sink).await
            }
            Fetch::Path(path) => session.get(cache, path, ids[0], sink).await,
        })
        .await
    }

    /// Runs a query that takes no ids.
    pub async fn list(&mut self, query: &Query, instant: Timestamp, sink: &mut dyn RowSink) -> Result<(), SourceError> {
        let timeout = self.source.settings.list_timeout;
        self.run(None, timeout, async |session| {
            session.read(&Request::without_ids(query, instant, timeout), sink).await
        })
        .await
    }

    /// Runs a query whose first columns are the parts of an id, and visits each id with the remaining cells.
    /// A row with a NULL there names nothing, and is skipped.
    pub async fn list_ids(
        &mut self,
        query: &Query,
        instant: Timestamp,
        space: &KeySpace,
        mut visit: impl FnMut(&str, &[Cell]) -> Result<(), SourceError> + Send,
    ) -> Result<(), SourceError> {
        let mut sink = |cells: &[Cell]| {
            let (parts, rest) = cells
                .split_at_checked(space.kinds.len())
                .ok_or_else(|| SourceError::invalid("it needs a column for each placeholder of the key"))?;
            match id_of(parts.iter()) {
                Some(id) => visit(&id, rest),
                None if parts.contains(&Cell::Null) => Ok(()),
                None => Err(SourceError::invalid("its first column is neither a number nor text")),
            }
        };
        self.list(query, instant, &mut sink).await
    }

    pub async fn describe(&mut self, query: &Query, names: &[String]) -> Result<Shape, SourceError> {
        self.run(None, self.source.settings.timeout, async |session| session.describe(query, names).await).await
    }

    pub async fn describe_cache(&mut self, cache: &Cache) -> Result<Shape, SourceError> {
        match &cache.fetch {
            Fetch::Query(query) => self.describe(query, cache.key.names()).await,
            Fetch::Path(_) => Ok(source::http_shape(cache.key.names())),
        }
    }

    pub async fn measure_lag(&mut self) -> Result<Lag, SourceError> {
        let is_own_query = self.source.settings.lag_query.is_some();
        match self.run(None, self.source.settings.timeout, async |session| session.lag().await).await {
            // A server that only speaks PostgreSQL's or MySQL's protocol may lack their functions.
            Err(error) if !is_own_query && matches!(error.fault, Fault::Invalid | Fault::Denied) => {
                Ok(Lag::Unknown(format!("Set lag_query ({error})")))
            }
            Err(error) if is_own_query => Err(SourceError::new(error.fault, format!("lag_query: {error}"))),
            result => result,
        }
    }

    /// The source's lag, measured again if the last measurement is too old to vouch for `settle`.
    pub(super) async fn lag(&mut self, settle: Millis) -> Result<Lag, SourceError> {
        let station = self.station;
        let _one_at_a_time = station.measuring_lag.lock().await;
        let now = time::now();
        let trusted_for = |lag: &Lag| if matches!(lag, Lag::Behind(_)) { (settle / 4).min(SECOND) } else { MINUTE / 2 };
        if let Some((lag, _)) = station.lag.lock().as_ref().filter(|(lag, at)| now - at < trusted_for(lag)) {
            return Ok(lag.clone());
        }
        let lag = self.measure_lag().await?;
        *station.lag.lock() = Some((lag.clone(), now));
        Ok(lag)
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.release();
    }
}

pub(super) fn id_of<'c>(parts: impl Iterator<Item = &'c Cell<'c>>) -> Option<Id> {
    let mut id = Id::default();
    for (index, part) in parts.enumerate() {
        id.extend((index > 0).then_some(SEPARATOR));
        part.write_id(&mut id).then_some(())?;
    }
    Some(id)
}
