# Installers add to ~/.bashrc. Ubuntu's returns early without a prompt, and only a user's own profile would read it.
if [ -n "${BASH_VERSION-}" ]; then
    PS1=${PS1:-'\w \$ '}
    # shellcheck source=/dev/null
    [ -e ~/.bash_profile ] || [ -e ~/.profile ] || [ ! -r ~/.bashrc ] || . ~/.bashrc
fi
