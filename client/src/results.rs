//! A batch's results, each once and in order, over as many connections as it takes.

use std::time::Duration;

use mayfly_proto::public::{BatchResultsRequest, ResultPage};
use tokio::time::timeout;
use tonic::{Status, Streaming};

use crate::retry::Attempts;
use crate::{Client, Error};

/// A replica sends a page twice a second, even an empty one.
const SILENCE: Duration = Duration::from_secs(3);

pub struct Results {
    request: BatchResultsRequest,
    attempts: Attempts,
    pages: Option<Streaming<ResultPage>>,
    /// The cursor at which to stop, once a page has told.
    end: Option<u32>,
}

impl Results {
    pub(crate) fn new(client: &Client, id: &str, cursor: u32, follow: bool) -> Self {
        let request = BatchResultsRequest { id: id.into(), cursor, follow };
        Self { request, attempts: Attempts::new(client), pages: None, end: None }
    }

    /// There is at least one page. Each has the batch's state, and may have no results.
    /// Safe to use in `select!`.
    pub async fn next(&mut self) -> Result<Option<ResultPage>, Error> {
        if self.end.is_some_and(|end| self.request.cursor >= end) {
            return Ok(None);
        }
        let mut silence = SILENCE;
        loop {
            let Self { request, attempts, pages, .. } = self;
            let read = attempts.unless_frozen(async {
                let pages = match pages {
                    Some(pages) => pages,
                    None => pages
                        .insert(attempts.rpc().batch_results(request.clone()).await?.into_inner()),
                };
                pages.message().await?.ok_or_else(|| Status::unavailable("the results broke off"))
            });
            let broken = match timeout(silence, read).await {
                Ok(Ok(page)) => return self.count(page).map(Some),
                Ok(Err(status)) => status,
                Err(_) => {
                    // The link may just be too slow for a page.
                    silence *= 2;
                    Status::unavailable("it does not answer")
                }
            };
            self.pages = None;
            self.attempts.failed(&broken).await?;
        }
    }

    fn count(&mut self, page: ResultPage) -> Result<ResultPage, Error> {
        self.attempts.connected();
        self.attempts.progressed();
        let malformed = || Error::Protocol("a page of results is malformed".into());
        let batch = page.batch.as_ref().ok_or_else(malformed)?;
        self.request.cursor += u32::try_from(page.results.len()).map_err(|_| malformed())?;
        self.end =
            if self.request.follow { Some(batch.tasks) } else { self.end.or(Some(batch.done)) };
        Ok(page)
    }
}
