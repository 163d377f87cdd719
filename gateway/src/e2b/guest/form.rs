//! The files of a multipart form, one piece at a time.
//!
//! Left to itself, the parser takes in all of the body that is ready, however little of that has been
//! asked for. So it is given one piece, and the next only once it has come to a stop.

use std::error::Error;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::extract::multipart::MultipartError;
use axum::extract::{FromRequest, Multipart, Request};
use axum::http::request::Parts;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use mayfly_proto::limits::require;
use parking_lot::Mutex;
use tonic::Status;

use super::body::Pieces;

/// Of what the parser is given with nothing coming out.
const MAX_GAP_BYTES: usize = 4 << 20;

#[derive(Default)]
struct Appetite {
    is_hungry: bool,
    gap: usize,
}

impl Appetite {
    fn note<T>(&mut self, parsed: Poll<T>, context: &Context) -> Poll<T> {
        if parsed.is_ready() {
            self.gap = 0;
        } else if !std::mem::replace(&mut self.is_hungry, true) {
            context.waker().wake_by_ref();
        }
        parsed
    }
}

pub struct Form {
    parser: Multipart,
    appetite: Arc<Mutex<Appetite>>,
}

fn misshapen(error: MultipartError) -> Status {
    let mut causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    let cause = causes.find_map(|cause| cause.downcast_ref::<Status>()).cloned();
    cause.unwrap_or_else(|| {
        Status::invalid_argument(format!("can't use the form: {}", error.body_text()))
    })
}

impl Form {
    pub async fn new(head: Parts, mut pieces: Pieces) -> Result<Self, Status> {
        let shared = Arc::<Mutex<Appetite>>::default();
        let appetite = Arc::clone(&shared);
        let rationed = stream::poll_fn(move |context| {
            let mut appetite = shared.lock();
            if !appetite.is_hungry {
                return Poll::Pending;
            }
            Poll::Ready(ready!(pieces.poll_next_unpin(context)).map(|piece| {
                let piece = piece?;
                require(appetite.gap <= MAX_GAP_BYTES, || {
                    format!("a form has at most {MAX_GAP_BYTES} bytes between its files")
                })?;
                *appetite = Appetite { is_hungry: false, gap: appetite.gap + piece.len() };
                Ok::<_, Status>(piece)
            }))
        });
        let request = Request::from_parts(head, Body::from_stream(rationed));
        let parser = Multipart::from_request(request, &()).await;
        let parser = parser.map_err(|refusal| Status::invalid_argument(refusal.body_text()))?;
        Ok(Self { parser, appetite })
    }

    /// Returns its field's name, its file's name, and its contents.
    pub async fn next_field(
        &mut self,
    ) -> Result<Option<(String, String, impl Stream<Item = Result<Bytes, Status>>)>, Status> {
        let (mut next, appetite) = (pin!(self.parser.next_field()), &self.appetite);
        let field = poll_fn(|context| {
            let parsed = next.as_mut().poll(context);
            appetite.lock().note(parsed, context)
        });
        let Some(mut field) = field.await.map_err(misshapen)? else { return Ok(None) };
        let [name, file] =
            [field.name(), field.file_name()].map(|it| it.unwrap_or_default().into());
        let contents = stream::poll_fn(move |context| {
            let parsed = field.poll_next_unpin(context);
            appetite.lock().note(parsed, context)
        });
        Ok(Some((name, file, contents.map_err(misshapen))))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    async fn form_of(pieces: impl Iterator<Item = Bytes> + Send + 'static) -> Form {
        let request = Request::builder().header("content-type", "multipart/form-data; boundary=b");
        let mut request = request.body(Body::empty()).unwrap();
        axum::extract::DefaultBodyLimit::disable().apply(&mut request);
        Form::new(request.into_parts().0, stream::iter(pieces.map(Ok)).boxed()).await.unwrap()
    }

    const FILE: &str =
        "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a/b\"\r\n\r\nxyz\r\n";

    #[tokio::test]
    async fn a_form_is_read_however_it_is_cut_and_never_far_ahead() {
        let text = Bytes::from(format!("{}--b--\r\n", FILE.repeat(20)));
        for size in [1, 7, 200, text.len()] {
            let pieces = Vec::from_iter(text.chunks(size).map(|piece| text.slice_ref(piece)));
            let taken = Arc::new(AtomicUsize::new(0));
            let counter = Arc::clone(&taken);
            let count = move |piece: &Bytes| _ = counter.fetch_add(piece.len(), Ordering::Relaxed);
            let mut form = form_of(pieces.into_iter().inspect(count)).await;
            for number in 1..=20 {
                let (name, file, contents) = form.next_field().await.unwrap().unwrap();
                let contents: Vec<_> = contents.try_collect().await.unwrap();
                assert_eq!((&*name, &*file, &*contents.concat()), ("file", "a/b", &b"xyz"[..]));
                assert!(taken.load(Ordering::Relaxed) <= number * FILE.len() + 2 * size + 8);
            }
            assert!(form.next_field().await.unwrap().is_none());
        }
    }

    #[tokio::test]
    async fn a_form_that_never_comes_to_a_file_is_refused() {
        let mut form = form_of(std::iter::repeat_n(Bytes::from(vec![b'x'; 1 << 20]), 64)).await;
        let refusal = form.next_field().await.err().unwrap();
        assert!(refusal.message().contains("between its files"), "{refusal}");
    }

    async fn check_form(input: &[u8]) -> Result<(), Status> {
        let pieces = Vec::from_iter(input.chunks(16).map(Bytes::copy_from_slice));
        let (mut form, mut rest) = (form_of(pieces.into_iter()).await, input);
        while let Some((_, _, contents)) = form.next_field().await? {
            let contents = contents.try_collect::<Vec<_>>().await?.concat();
            let start = (0..=rest.len()).find(|&start| rest[start..].starts_with(&contents));
            rest = &rest[start.expect("the form does not hold that") + contents.len()..];
        }
        Ok(())
    }

    #[test]
    fn a_mangled_form_gives_only_its_own_bytes_or_is_refused() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        mayfly_fuzz::fuzz(1000, &[format!("{FILE}{FILE}--b--\r\n")], |input| {
            if let Err(refusal) = runtime.block_on(check_form(input)) {
                assert_eq!(refusal.code(), tonic::Code::InvalidArgument);
            }
        });
    }
}
