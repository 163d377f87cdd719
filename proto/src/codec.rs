//! The codec of every call: prost's, except that a command's chunks travel in batches.

use std::any::TypeId;
use std::marker::PhantomData;

use prost::Message;
use tonic::codec::BufferSettings;
use tonic_prost::{ProstDecoder, ProstEncoder};

use crate::flow::BATCH;

/// tonic's own choice.
const FIRST_BUFFER: usize = 8 << 10;

pub struct Codec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

/// Not a tunnel's frames: there can be thousands of tunnels, and each that stalls holds a batch.
fn is_batched<T: 'static>() -> bool {
    [
        TypeId::of::<crate::guest::HostFrame>(),
        TypeId::of::<crate::guest::GuestFrame>(),
        TypeId::of::<crate::types::Event>(),
        #[cfg(feature = "host")]
        TypeId::of::<crate::fleet::AttachFrame>(),
        #[cfg(feature = "host")]
        TypeId::of::<crate::public::RunFrame>(),
    ]
    .contains(&TypeId::of::<T>())
}

impl<T: Message + 'static, U: Message + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = ProstDecoder<U>;

    /// A batch holds only messages that are ready, so none waits for another.
    fn encoder(&mut self) -> Self::Encoder {
        let batches = is_batched::<T>().then(|| BufferSettings::new(FIRST_BUFFER, BATCH));
        ProstEncoder::new(batches.unwrap_or_default())
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::default()
    }
}
