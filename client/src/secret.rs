//! Secrets, which go in and never come back. An empty `tenant` is the caller's own.

use bytes::Bytes;
use mayfly_proto::id::SecretName;
use mayfly_proto::public::{SecretRequest, SetSecretRequest};
use mayfly_proto::types::{Empty, Secret};

use crate::{Client, Error};

impl Client {
    /// Replaces any secret of the same name.
    pub async fn set_secret(
        &self,
        tenant: &str,
        secret: Secret,
        value: Bytes,
    ) -> Result<(), Error> {
        let request = &SetSecretRequest { tenant: tenant.into(), secret: Some(secret), value };
        self.retry(|mut rpc| async move { rpc.set_secret(request.clone()).await }).await.map(drop)
    }

    pub async fn delete_secret(&self, tenant: &str, name: &SecretName) -> Result<(), Error> {
        let request = &SecretRequest { tenant: tenant.into(), name: name.to_string() };
        self.retry(|mut rpc| async move { rpc.delete_secret(request.clone()).await })
            .await
            .map(drop)
    }

    /// The JSON Web Key Set that checks identity tokens.
    pub async fn token_keys(&self) -> Result<String, Error> {
        Ok(self.retry(|mut rpc| async move { rpc.get_token_keys(Empty {}).await }).await?.jwks)
    }
}
