//! Who is calling which sandbox, and as which of its users.

use axum::extract::FromRequestParts;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use mayfly_proto::fleet::{Process, ProcessQuery};
use mayfly_proto::limits::DEFAULT_TEMPLATE;
use mayfly_proto::types::{Command, CommandRef};
use tonic::{Code, Status};

use super::connect::Refusal;
use super::outcome::gone;
use crate::Gateway;
use crate::auth::Caller;
use crate::e2b::Addressed;
use crate::e2b::auth::Token;
use crate::singles::Stage;

/// E2B's default user, which `base` has though it names none.
const BASE_USER: &str = "user";

#[derive(Clone)]
pub struct Visit {
    pub gateway: Gateway,
    pub caller: Caller,
    pub id: String,
    /// Empty for the template's.
    pub user: String,
}

pub fn addressed(head: &Parts) -> Option<&str> {
    head.extensions.get::<Addressed>()?.0.as_deref()
}

fn basic_user(head: &Parts) -> Result<String, Status> {
    let header = head.headers.get(AUTHORIZATION).map(|header| header.as_bytes());
    let Some(encoded) = header.and_then(|header| header.strip_prefix(b"Basic ")) else {
        return Ok(String::new());
    };
    let pair = BASE64_STANDARD.decode(encoded).ok().and_then(|pair| String::from_utf8(pair).ok());
    let pair = pair.ok_or_else(|| Status::invalid_argument("the user is not text in base64"))?;
    Ok(pair.rsplit_once(':').map_or(&*pair, |(user, _password)| user).into())
}

impl FromRequestParts<Gateway> for Visit {
    type Rejection = Refusal;

    async fn from_request_parts(head: &mut Parts, gateway: &Gateway) -> Result<Self, Refusal> {
        Ok(Self::by_token(gateway, head).await?)
    }
}

impl Visit {
    /// It passes no barrier. Whatever it goes on to do passes one, and checks the key again.
    pub async fn by_token(gateway: &Gateway, head: &Parts) -> Result<Self, Status> {
        let id = addressed(head).ok_or_else(|| {
            Status::invalid_argument("name the sandbox in the host, or in E2b-Sandbox-Id")
        })?;
        let token = head.headers.get(Token::Access.header()).and_then(|token| token.to_str().ok());
        let holder = |state: &_| Token::Access.holder(state, id, token.unwrap_or_default());
        let caller = gateway.scheduler.check(holder).await?;
        Ok(Self { gateway: gateway.clone(), caller, id: id.into(), user: basic_user(head)? })
    }

    pub fn reference(&self, command_id: &str) -> CommandRef {
        CommandRef { sandbox_id: self.id.clone(), command_id: command_id.into() }
    }

    /// A command with E2B's defaults.
    pub async fn command(&self, argv: Vec<String>) -> Result<Command, Status> {
        let mut user = self.user.clone();
        if user.is_empty() {
            // This reads only what never changes, so it needs a barrier only to find the sandbox.
            let is_base = self.gateway.scheduler.check(|state| {
                let single =
                    state.records.singles.get(&self.id).ok_or_else(|| Status::not_found(""))?;
                Ok(single.spec().template == DEFAULT_TEMPLATE)
            });
            user.extend(self.explained(is_base.await).await?.then_some(BASE_USER));
        }
        Ok(Command { argv, user, from_home: true, ..Command::default() })
    }

    pub async fn find(&self, query: ProcessQuery) -> Result<Vec<Process>, Status> {
        self.gateway.scheduler.barrier().await?;
        self.explained(self.gateway.find_processes(&self.caller, &self.id, query).await).await
    }

    pub async fn require_running(&self) -> Result<(), Status> {
        self.gateway.still_allowed(&self.caller)?;
        match self.gateway.stage(&self.caller, &self.id).await {
            Ok(Stage::Paused) => Err(gone(&self.id, "it is paused")),
            Ok(Stage::Finished(finished, _)) => {
                let exit = finished.result.unwrap_or_default().exit.unwrap_or_default();
                Err(gone(
                    &self.id,
                    &format!("it ended as `{}`: {}", exit.outcome().name(), exit.reason),
                ))
            }
            Err(status) if status.code() == Code::NotFound => {
                Err(gone(&self.id, "there is no such sandbox"))
            }
            stage => stage.map(drop),
        }
    }

    pub async fn explained<T>(&self, outcome: Result<T, Status>) -> Result<T, Status> {
        match outcome {
            Err(status) => Err(self.explain(status).await),
            done => done,
        }
    }

    /// The SDKs would take a sandbox that is not found for a missing file or process.
    pub async fn explain(&self, status: Status) -> Status {
        match status.code() {
            Code::NotFound | Code::FailedPrecondition | Code::DataLoss => {
                self.require_running().await.err().unwrap_or(status)
            }
            _ => status,
        }
    }
}
