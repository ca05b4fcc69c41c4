# Adds the certificate $0 to the trust store of the image's Java, if it has one.
keytool=$(command -v "${JAVA_HOME:-/}/bin/keytool" || command -v keytool) || exit 0
home=$(readlink -f "$keytool")
home=${home%/bin/keytool}
store=$home/lib/security/cacerts
[ -e "$store" ] || store=$home/jre/lib/security/cacerts
[ -e "$store" ] && "$keytool" -J-XX:-UsePerfData -importcert -noprompt \
    -alias "airlock-$(cksum <"$0")" -file "$0" -keystore "$store" -storepass changeit
