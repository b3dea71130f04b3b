//! The loop that hands a SQL result to a sink, for every database.

use futures_util::{Stream, TryStreamExt};
use sqlx::Either;

use super::{Cell, Column, RowSink, SourceError};

/// Stands for a cell that the driver cannot give. It fails the row, where a NULL would be written.
pub(super) const MALFORMED: Cell = Cell::Unreadable("is malformed");

/// `describe` gives each column of the first row with its decoder, and `decode` uses that on a row's cell.
pub(super) async fn deliver<Summary, Row, Decoder>(
    mut steps: impl Stream<Item = sqlx::Result<Either<Summary, Row>>> + Unpin,
    describe: impl Fn(&Row) -> Vec<(Column, Decoder)>,
    decode: impl for<'row> Fn(&'row Row, usize, &Decoder) -> Cell<'row>,
    sink: &mut dyn RowSink,
) -> Result<(), SourceError> {
    let (mut decoders, mut room): (Vec<Decoder>, Vec<Cell>) = Default::default();
    while let Some(step) = steps.try_next().await? {
        let Either::Right(row) = &step else { continue };
        if decoders.is_empty() {
            let columns;
            (columns, decoders) = describe(row).into_iter().unzip();
            sink.columns(columns)?;
        }
        let mut cells = room;
        cells.extend(decoders.iter().enumerate().map(|(index, decoder)| decode(row, index, decoder)));
        sink.row(&cells)?;
        // Collecting nothing keeps the allocation, and ends its borrow of this row.
        cells.clear();
        room = cells.into_iter().map(|_| Cell::Null).collect();
    }
    Ok(())
}
