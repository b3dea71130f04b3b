//! The loop that hands a SQL result to a sink, for every database.

use futures_util::{Stream, TryStreamExt};

use super::{Cell, Column, RowSink, SourceError};

/// `describe` gives each column of the first row with its decoder, and `decode` uses that on a row's cell.
pub(super) async fn deliver<Row, Decoder>(
    mut rows: impl Stream<Item = sqlx::Result<Row>> + Unpin,
    describe: impl FnOnce(&Row) -> Vec<(Column, Decoder)>,
    decode: impl for<'row> Fn(&'row Row, usize, &Decoder) -> sqlx::Result<Cell<'row>>,
    sink: &mut dyn RowSink,
) -> Result<(), SourceError> {
    let Some(mut row) = rows.try_next().await? else { return Ok(()) };
    let (columns, decoders): (Vec<Column>, Vec<Decoder>) = describe(&row).into_iter().unzip();
    sink.columns(columns)?;
    let mut room: Vec<Cell> = Vec::with_capacity(decoders.len());
    loop {
        let mut cells = room;
        for (index, decoder) in decoders.iter().enumerate() {
            cells.push(decode(&row, index, decoder)?);
        }
        sink.row(&cells)?;
        // Collecting nothing keeps the allocation, and ends its borrow of this row.
        cells.clear();
        room = cells.into_iter().map(|_| Cell::Null).collect();
        match rows.try_next().await? {
            Some(next) => row = next,
            None => return Ok(()),
        }
    }
}
