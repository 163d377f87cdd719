//! `mayfly secret`: credentials that a worker adds to a VM's requests, and that never enter the VM.

mod value;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use mayfly_client::Client;
use mayfly_proto::id::{SecretName, TenantName};
use mayfly_proto::types::Secret;
use serde::Serialize;

use crate::listing::{Listing, Row};
use crate::{connect, tenant, terminal, units};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// Store a secret, or replace one; its value comes from stdin
    Set(Setting),
    /// List the secrets, less their values
    List {
        /// Only this tenant's
        #[arg(long)]
        tenant: Option<TenantName>,
        #[command(flatten)]
        listing: Listing,
    },
    /// Delete a secret
    Delete {
        name: SecretName,
        /// Whose it is; another's takes an `admin` key [default: your own]
        #[arg(long)]
        tenant: Option<TenantName>,
    },
    /// Print the public keys that check identity tokens, as a JSON Web Key Set
    Jwks,
}

#[derive(clap::Args)]
pub struct Setting {
    name: SecretName,
    /// Taken only to be refused, since clap would print it.
    #[arg(hide = true)]
    value: Option<String>,
    /// A NAME or *.NAME that gets it, over HTTPS, with any :PORT
    #[arg(long = "host", value_name = "HOST", required = true, value_delimiter = ',')]
    hosts: Vec<String>,
    /// The header that carries it
    #[arg(long, value_name = "NAME", default_value = "Authorization")]
    header: String,
    /// Goes before the value, with any space [default: "Bearer " for Authorization, or "Basic " with --basic]
    #[arg(long, value_name = "TEXT")]
    prefix: Option<String>,
    /// Send it as this user's password, in basic authentication
    #[arg(long, value_name = "USER")]
    basic: Option<String>,
    /// Add it only to requests with this method [default: any]
    #[arg(long = "method", value_name = "METHOD", value_delimiter = ',')]
    methods: Vec<String>,
    /// Add it only to requests for this path, or below it [default: any]
    #[arg(long = "path", value_name = "PATH")]
    paths: Vec<String>,
    /// Store no value, and send a short-lived signed token that names the tenant and the task
    #[arg(long)]
    identity: bool,
    /// Take the value from this environment variable
    #[arg(long, value_name = "VARIABLE", conflicts_with = "identity")]
    from_env: Option<String>,
    /// Whose it is; another's takes an `admin` key [default: your own]
    #[arg(long)]
    tenant: Option<TenantName>,
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = connect::client()?;
    match action {
        Action::Set(setting) => set(&client, setting).await?,
        Action::List { tenant, listing } => {
            let mut rows = Vec::new();
            for tenant in tenant::visible(&client, tenant.as_ref()).await? {
                rows.extend(
                    tenant.secrets.into_iter().map(|secret| SecretRow::new(&tenant.name, secret)),
                );
            }
            listing.print(&rows)?;
        }
        Action::Delete { name, tenant } => delete(&client, &tenant, &name).await?,
        Action::Jwks => terminal::print_line(client.token_keys().await?)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn or_own(tenant: &Option<TenantName>) -> &str {
    tenant.as_ref().map_or("", TenantName::as_str)
}

async fn set(client: &Client, setting: Setting) -> Result<()> {
    let secret = setting.secret()?;
    let value = match &setting.from_env {
        Some(variable) => value::from_env(variable)?,
        None if secret.identity => Vec::new(),
        None => value::from_stdin().await?,
    };
    Ok(client.set_secret(or_own(&setting.tenant), secret.resolved(&value)?, value.into()).await?)
}

/// Repeating it is harmless, but a slip must not pass for a secret that is gone.
async fn delete(client: &Client, tenant: &Option<TenantName>, name: &SecretName) -> Result<()> {
    let namesakes = async || {
        let secrets = tenant::visible(client, tenant.as_ref())
            .await?
            .into_iter()
            .flat_map(|tenant| tenant.secrets);
        anyhow::Ok(secrets.filter(|secret| secret.name == name.as_str()).count())
    };
    let before = namesakes().await?;
    client.delete_secret(or_own(tenant), name).await?;
    if namesakes().await? == before {
        terminal::complain(format_args!(
            "the tenant had no secret {name}; `mayfly secret list` shows the names and tenants"
        ));
    }
    Ok(())
}

impl Setting {
    fn secret(&self) -> Result<Secret> {
        ensure!(
            self.value.is_none(),
            "any user can read a command's arguments, so give the value on stdin or with --from-env; \
             each --host, --method and --path takes one word"
        );
        ensure!(
            !self.basic.as_ref().is_some_and(|user| user.contains(':')),
            "--basic takes only the user; the password is the secret's value"
        );
        let usual_prefix = match self.basic {
            Some(_) => "Basic ",
            None if self.header.eq_ignore_ascii_case("authorization") => "Bearer ",
            None => "",
        };
        Ok(Secret {
            name: self.name.to_string(),
            hosts: self.hosts.clone(),
            header: self.header.clone(),
            prefix: self.prefix.as_deref().unwrap_or(usual_prefix).into(),
            basic_user: self.basic.clone(),
            methods: self.methods.clone(),
            paths: self.paths.clone(),
            identity: self.identity,
            ..Secret::default()
        })
    }
}

#[derive(Serialize)]
struct SecretRow {
    name: String,
    tenant: String,
    hosts: Vec<String>,
    header: String,
    prefix: String,
    basic_user: Option<String>,
    methods: Vec<String>,
    paths: Vec<String>,
    identity: bool,
    version: u64,
    set: String,
    set_by: String,
}

impl SecretRow {
    fn new(tenant: &str, secret: Secret) -> Self {
        Self {
            name: secret.name,
            tenant: tenant.into(),
            hosts: secret.hosts,
            header: secret.header,
            prefix: secret.prefix,
            basic_user: secret.basic_user,
            methods: secret.methods,
            paths: secret.paths,
            identity: secret.identity,
            version: secret.version,
            set: units::show_time(secret.set_unix_ms),
            set_by: secret.set_by,
        }
    }
}

impl Row for SecretRow {
    const HEADINGS: &[&str] = &["NAME", "TENANT", "HOSTS", "SENT AS", "METHODS", "PATHS", "SET"];

    fn cells(&self) -> Vec<String> {
        let or_any = |list: &[String]| if list.is_empty() { "any".into() } else { list.join(",") };
        let value = if self.identity { "TOKEN" } else { "VALUE" };
        let value =
            self.basic_user.as_ref().map_or(value.into(), |user| format!("base64({user}:{value})"));
        vec![
            self.name.clone(),
            self.tenant.clone(),
            self.hosts.join(","),
            format!("{}: {}{value}", self.header, self.prefix),
            or_any(&self.methods),
            or_any(&self.paths),
            self.set.clone(),
        ]
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        setting: Setting,
    }

    fn secret(flags: &str) -> Result<Secret> {
        Flags::parse_from(format!("set api --host a.test {flags}").split_whitespace())
            .setting
            .secret()
    }

    #[test]
    fn the_prefix_follows_the_header() {
        for (flags, prefix) in [
            ("", "Bearer "),
            ("--header AUTHORIZATION", "Bearer "),
            ("--basic git", "Basic "),
            ("--header x-api-key", ""),
            ("--prefix=", ""),
        ] {
            assert_eq!(secret(flags).unwrap().prefix, prefix, "{flags}");
        }
    }

    #[test]
    fn a_value_among_the_arguments_is_refused_and_not_repeated() {
        for flags in ["hunter2", "--basic git:hunter2"] {
            assert!(!secret(flags).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
