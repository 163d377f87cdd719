//! Which region a call goes to. New work is given one before any region can admit it, and keeps it
//! through every retry, so that a lost reply never has it run in two.
//!
//! ```text
//! send it as unplaced ─► the fleet's only region serves it
//!    └─ refused unread, as there are several ─► ChooseRegion ─► send it with that region's name
//! ```

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mayfly_proto::public::{ChoiceRequest, Wish};
use mayfly_proto::types::Spec;
use mayfly_proto::wish::{REGION_HEADER, UNPLACED_HEADER, region_named_by};
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::{Code, Status};

use crate::{Client, Error, Rpc};

const TOO_OLD: &str = "this fleet's release has no regions; name none, or upgrade it";

#[derive(Clone, Default, Eq, Hash, PartialEq)]
pub(crate) enum Route {
    /// Wherever the gateway sends it.
    #[default]
    Usual,
    Unplaced,
    In(AsciiMetadataValue),
}

impl Route {
    fn to(region: &str) -> Self {
        // No region has a name that a header can't hold, nor this one.
        Self::In(region.parse().unwrap_or(AsciiMetadataValue::from_static("?")))
    }

    pub fn of(wish: &Wish) -> Self {
        wish.regions.first().map_or(Self::Usual, |first| Self::to(first))
    }

    pub fn mark(&self, headers: &mut MetadataMap) {
        match self {
            Self::Usual => None,
            Self::Unplaced => headers.insert(UNPLACED_HEADER, 1.into()),
            Self::In(region) => headers.insert(REGION_HEADER, region.clone()),
        };
    }
}

/// What the choice of a region depends on.
#[derive(Default)]
pub struct Work<'a> {
    pub shapes: &'a [Spec],
    /// Zero is one.
    pub tasks: u32,
    /// Its idempotency key is the caller's, and may come again from another process.
    pub has_lasting_key: bool,
    /// For a batch that continues an open one with the same.
    pub content: &'a str,
    /// Where that one is thought to be.
    pub last_region: &'a str,
}

impl Client {
    /// The same connections, with this in place of [`crate::Config::wish`].
    pub fn with_wish(&self, wish: Wish) -> Result<Self, Error> {
        wish.check().map_err(|flaw| Error::Config(flaw.to_string()))?;
        Ok(Self { route: Route::of(&wish), wish: wish.into(), ..self.clone() })
    }

    /// Every call of the new client is served in this region, but for one that names another's id.
    pub fn in_region(&self, name: &str) -> Result<Self, Error> {
        self.with_wish(Wish { regions: vec![name.into()], spill: false })
    }

    /// The same for the region of this task or batch, which is where its blobs are.
    pub fn near(&self, id: &str) -> Self {
        self.by(Route::to(region_named_by(id)))
    }

    /// The same for the region where this work should go, for work that needs blobs there first.
    pub async fn place(&self, work: &Work<'_>) -> Result<Self, Error> {
        self.choose(work, "").await
    }

    pub fn has_alternatives(&self) -> bool {
        self.wish.has_alternatives()
    }

    /// Whether it names a region, or has heard that the fleet has several.
    pub fn is_regional(&self) -> bool {
        self.route != Route::Usual || self.replicas.has_regions.load(Relaxed)
    }

    pub(crate) fn without_alternatives(&self) -> Self {
        Self { wish: self.wish.first_only().into(), ..self.clone() }
    }

    fn by(&self, route: Route) -> Self {
        Self { route, wish: Arc::default(), ..self.clone() }
    }

    /// The client with which to ask for new work. Its call may fail with [`Error::Unplaced`].
    async fn for_new(&self, work: &Work<'_>) -> Result<Self, Error> {
        match self.route {
            Route::Usual if !self.replicas.has_regions.load(Relaxed) => {
                Ok(Self { route: Route::Unplaced, ..self.clone() })
            }
            Route::In(_) if !self.wish.has_alternatives() => Ok(self.clone()),
            // Boxed, so that it adds nothing to the future of a request to a lone region.
            _ => Box::pin(self.choose(work, "")).await,
        }
    }

    /// Makes a call that admits new work under this idempotency key.
    pub(crate) async fn admit<T, Reply: Future<Output = Result<T, Error>>>(
        &self,
        work: &Work<'_>,
        key: &str,
        call: impl Fn(Self) -> Reply,
    ) -> Result<T, Error> {
        match call(self.for_new(work).await?).await {
            Err(Error::Unplaced) => call(Box::pin(self.choose(work, key)).await?).await,
            answer => answer,
        }
    }

    async fn choose(&self, work: &Work<'_>, sent_key: &str) -> Result<Self, Error> {
        let request = &ChoiceRequest {
            wish: Some(Wish::clone(&self.wish)),
            shapes: work.shapes.into(),
            tasks: work.tasks,
            lasting_key: work.has_lasting_key,
            sent_key: sent_key.into(),
            content: work.content.into(),
            last_region: work.last_region.into(),
            only_find: false,
        };
        let asker = self.by(Route::Usual);
        let ask = |mut rpc: Rpc| async move { rpc.choose_region(request.clone()).await };
        match asker.retry(ask).await {
            Ok(choice) => Ok(self.by(Route::to(&choice.region))),
            Err(Error::Refused { code: Code::Unimplemented, .. }) => match self.wish.regions[..] {
                [] => Ok(asker),
                _ => Err(Error::Config(TOO_OLD.into())),
            },
            Err(error) => Err(error),
        }
    }
}

/// An older release would ignore the header, and serve the call wherever it arrived.
pub(crate) async fn require_regions(mut rpc: Rpc) -> Result<(), Status> {
    match rpc.choose_region(ChoiceRequest { only_find: true, ..ChoiceRequest::default() }).await {
        Err(status) if status.code() == Code::Unimplemented => Err(Status::unimplemented(TOO_OLD)),
        answer => answer.map(drop),
    }
}
