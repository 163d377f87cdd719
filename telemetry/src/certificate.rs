//! When a certificate expires, which rustls keeps to itself.

use yasna::tags::TAG_UTCTIME;
use yasna::{ASN1Result, BERReader};

/// In Unix seconds.
pub fn expiry(certificate: &[u8]) -> ASN1Result<i64> {
    let fields = |der: &[u8]| {
        yasna::parse_der(der, |sequence| sequence.collect_sequence_of(|field| field.read_der()))
    };
    let field = |der: &[u8], place: usize| {
        let missing = yasna::ASN1Error::new(yasna::ASN1ErrorKind::Eof);
        fields(der)?.into_iter().nth(place).ok_or(missing)
    };
    let time = |time: BERReader| match time.lookahead_tag()? {
        TAG_UTCTIME => Ok(time.read_utctime()?.datetime().unix_timestamp()),
        _ => Ok(time.read_generalized_time()?.datetime().unix_timestamp()),
    };
    // RFC 5280: the validity follows the version, serial number, algorithm and issuer.
    let validity = field(&field(certificate, 0)?, 4)?;
    yasna::parse_der(&field(&validity, 1)?, time)
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, KeyPair, date_time_ymd};

    #[test]
    fn expiry_is_read_in_both_of_its_encodings() {
        for (year, expected) in [(2030, 1_893_456_000), (2060, 2_840_140_800)] {
            let mut params = CertificateParams::default();
            params.not_after = date_time_ymd(year, 1, 1);
            let certificate = params.self_signed(&KeyPair::generate().unwrap()).unwrap();
            assert_eq!(super::expiry(certificate.der()), Ok(expected));
        }
        assert!(super::expiry(b"\x30\x00").is_err());
    }
}
