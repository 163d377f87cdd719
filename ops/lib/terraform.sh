# shellcheck shell=bash disable=SC2154 # env.sh sets $cache, and clients.sh sets $clients.
# What checks terraform/. Source env.sh and clients.sh first.

# The oldest that the modules allow. 1.15.5 also panics when it prints a failed assertion.
terraform_packages=(terraform=1.14.9 tflint=0.62.1 terraform-provider-aws=6.46.0)
terraform_needs=(jq:jq)
for module in yaml jsonschema jsonpatch jinja2 configobj requests; do
    terraform_needs+=("/usr/share/doc/python3-$module:python3-$module")
done

install_terraform_packages() {
    rmdir "$1"
    micromamba create --quiet --yes --prefix "$1" --channel conda-forge "${terraform_packages[@]}"
}

# Installing the package would have it take this machine over at the next boot.
unpack_cloud_init() (
    update_package_lists
    cd "$1" || exit
    apt-get -q download cloud-init
    dpkg-deb --extract ./cloud-init_*.deb .
)

# Debian has no Terraform. Without it, ops/tests/terraform says that it was skipped.
install_terraform() {
    ! have micromamba || provide terraform install_terraform_packages <(echo "${terraform_packages[@]}")
    provide cloud-init unpack_cloud_init /etc/debian_version
}
