//! Templates, and the cache of layers.

use std::collections::BTreeMap;

use mayfly_proto::id::TemplateName;
use mayfly_proto::limits::{DEFAULT_TEMPLATE, Invalid, MAX_NAME_BYTES, MAX_REASON_BYTES, require};
use mayfly_proto::public::{NamedTemplate, PutTemplateRequest};
use mayfly_proto::regions::write_request::Write;
use mayfly_proto::types::{Bundle, Template};
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::{Named, PutTemplate, Remember};
use tonic::Status;

use crate::Gateway;
use crate::auth::Caller;

const MAX_KEYS: usize = 1024;

type Layers = BTreeMap<String, Bundle>;

fn check_name(name: &str) -> Result<(), Invalid> {
    name.parse::<TemplateName>()?;
    require(name != DEFAULT_TEMPLATE, || {
        format!("`{name}` is built into every worker, and can't be replaced or deleted")
    })
}

fn check_keys<'a>(mut keys: impl ExactSizeIterator<Item = &'a String>) -> Result<(), Invalid> {
    require(keys.len() <= MAX_KEYS && keys.all(|key| key.len() <= MAX_NAME_BYTES), || {
        format!("a request names at most {MAX_KEYS} layers, by keys of {MAX_NAME_BYTES} bytes")
    })
}

impl Gateway {
    pub async fn put_template(
        &self,
        caller: &Caller,
        mut request: PutTemplateRequest,
    ) -> Result<NamedTemplate, Status> {
        check_name(&request.name)?;
        require(request.source.len() <= MAX_REASON_BYTES, || {
            format!("a template's source has at most {MAX_REASON_BYTES} bytes")
        })?;
        let (tenant, name) = (caller.tenant.clone(), request.name.clone());
        let mut template = request.template.unwrap_or_default().resolved()?;
        for layer in &mut template.layers {
            self.scheduler.state().measure(&tenant, layer)?;
        }
        let digest = template.digest(&tenant);
        request.template = Some(template);
        let put = PutTemplate { tenant, digest, request: Some(request.clone()) };
        self.write_shared(caller, Op::PutTemplate(put), Write::PutTemplate(request)).await?;
        Ok(NamedTemplate { template: None, ..self.template(caller, &name)? })
    }

    pub fn template(&self, caller: &Caller, name: &str) -> Result<NamedTemplate, Status> {
        let state = self.scheduler.state();
        let alias = state.records.tenants[&caller.tenant].templates.get(name);
        let alias =
            alias.ok_or_else(|| Status::not_found(format!("there is no template {name:.64?}")))?;
        let template = state.records.template(&alias.digest).cloned();
        Ok(NamedTemplate { template, ..state.template_view(name, alias) })
    }

    pub fn list_templates(&self, caller: &Caller) -> Vec<NamedTemplate> {
        let state = self.scheduler.state();
        let all = state.records.tenants[&caller.tenant].templates.iter();
        let listed = all.filter(|(_, alias)| !alias.temporary);
        listed.map(|(name, alias)| state.template_view(name, alias)).collect()
    }

    pub async fn delete_template(&self, caller: &Caller, name: String) -> Result<(), Status> {
        check_name(&name)?;
        let named = Named { tenant: caller.tenant.clone(), name: name.clone() };
        self.write_shared(caller, Op::DeleteTemplate(named), Write::DeleteTemplate(name)).await
    }

    pub async fn recall_layers(
        &self,
        caller: &Caller,
        keys: Vec<String>,
    ) -> Result<Layers, Status> {
        check_keys(keys.iter())?;
        let recall = || {
            let (state, retention_us) = (self.scheduler.state(), self.scheduler.retention_us());
            let (mut found, mut any_due) = (Layers::new(), false);
            for key in &keys {
                if let Some((bundle, is_due)) = state.recall(&caller.tenant, key, retention_us) {
                    found.insert(key.clone(), bundle.clone());
                    any_due |= is_due;
                }
            }
            (found, any_due)
        };
        match recall() {
            (found, false) => Ok(found),
            // A sweep may come first.
            (found, true) => self.remember(caller, found).await.map(|()| recall().0),
        }
    }

    pub async fn remember_layers(&self, caller: &Caller, mut layers: Layers) -> Result<(), Status> {
        check_keys(layers.keys())?;
        for bundle in layers.values_mut() {
            Template { layers: vec![bundle.clone()], ..Template::default() }.resolved()?;
            self.scheduler.state().measure(&caller.tenant, bundle)?;
        }
        self.remember(caller, layers).await
    }

    async fn remember(&self, caller: &Caller, layers: Layers) -> Result<(), Status> {
        let remember = Remember { tenant: caller.tenant.clone(), layers };
        self.scheduler.propose(&caller.key, Op::Remember(remember)).await.map(drop)
    }
}
