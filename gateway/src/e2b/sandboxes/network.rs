//! A sandbox's network as E2B's API describes it, at its start and later.

use axum::http::StatusCode;
use mayfly_proto::egress::Rules;
use mayfly_proto::public::settings::Exposure;
use mayfly_proto::public::{SetEgressRequest, Settings};
use mayfly_proto::types::Egress;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::headers::{self, HeaderRules};
use super::{Call, On, egress, refuse_any};
use crate::e2b::error::Error;
use crate::e2b::wire::Json;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    rules: Option<HeaderRules>,
    /// A new sandbox has it outside its `network`.
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    expose_localhost_ports: Option<bool>,
    egress_proxy: Option<IgnoredAny>,
    dns_servers: Option<Vec<IgnoredAny>>,
    https_ports: Option<Vec<IgnoredAny>>,
}

/// What a sandbox may reach.
pub struct Outward {
    allow: Vec<String>,
    deny: Vec<String>,
    has_default: bool,
    rules: HeaderRules,
}

impl Network {
    /// Into the settings of its ports, and the rest.
    pub fn split(self, allow_internet_access: Option<bool>) -> Result<(Settings, Outward), Error> {
        refuse_any([
            ("egressProxy", self.egress_proxy.is_some()),
            ("dnsServers", self.dns_servers.is_some_and(|servers| !servers.is_empty())),
            ("httpsPorts", self.https_ports.is_some_and(|ports| !ports.is_empty())),
            ("exposeLocalhostPorts: false", self.expose_localhost_ports == Some(false)),
        ])?;
        let is_open = self.allow_public_traffic != Some(false);
        let inward = Settings {
            exposure: if is_open { Exposure::Open } else { Exposure::Guarded }.into(),
            host_mask: self.mask_request_host.unwrap_or_default(),
            ..Settings::default()
        };
        let outward = Outward {
            allow: self.allow_out.unwrap_or_default(),
            deny: self.deny_out.unwrap_or_default(),
            has_default: ![allow_internet_access, self.allow_internet_access]
                .contains(&Some(false)),
            rules: self.rules.unwrap_or_default(),
        };
        Ok((inward, outward))
    }
}

impl Outward {
    /// It stores the secrets that the policy names.
    pub async fn policy(
        self,
        Call { gateway, caller, .. }: &Call,
    ) -> Result<Option<Egress>, Error> {
        let mut grant = gateway.egress_grant(caller);
        if !self.has_default {
            grant.default_allow.clear();
        }
        let allow = egress::rules(&grant, &self.allow, &self.deny)?;
        let secrets = headers::secrets(self.rules, &Rules::of(&allow))?;
        if allow.is_empty() {
            return Ok(None);
        }
        let mut egress = Egress { allow, ..Egress::default() };
        if !secrets.is_empty() {
            // So that a request which is bound to be refused stores nothing.
            gateway.require_granted(caller, &egress)?;
        }
        for (secret, value) in secrets {
            let (scheduler, tenant) = (&gateway.scheduler, caller.tenant.clone());
            let name =
                scheduler.set_temporary_secret(&caller.key, tenant, secret, value.as_bytes());
            egress.secrets.push(name.await?);
        }
        Ok(Some(egress))
    }
}

pub async fn replace(
    On { call, id, .. }: On,
    Json(network): Json<Network>,
) -> Result<StatusCode, Error> {
    if network.allow_public_traffic.is_some() || network.mask_request_host.is_some() {
        return Err(Error::unsupported("changing `allowPublicTraffic` or `maskRequestHost`"));
    }
    let egress = network.split(None)?.1.policy(&call).await?;
    let sandbox = call.gateway.set_egress(&call.caller, SetEgressRequest { id, egress }).await?;
    call.gateway.teach_authority(&call.caller, &sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}
