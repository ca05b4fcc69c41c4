# escape=\
ARG BASE=base
FROM --platform=linux/amd64 ${BASE:-example.com/a:1} AS first
ENV A=1 B="two ${A:+x}" C='$A'
LABEL a=b
WORKDIR /work/${A#1}
USER 1000:1000
SHELL ["sh", "-c"]
RUN echo one \
    # a comment
    && echo two
RUN <<-"END" cat
	text $A
	END
COPY --chown=1:1 --chmod=644 ["a b", "c*", "/d/"]
FROM first
COPY --from=first /a /b
COPY <<END /file
$B
END
ADD a.tar /
EXPOSE 80/tcp
HEALTHCHECK --interval=1s CMD true
ENTRYPOINT ["a"]
CMD b
RUN --network=none --mount=type=cache,target=/c,sharing=locked --mount='"src=a,b",dst=${A%%.*},rw' \
    --mount=type=secret,id=k,env=K,required --mount=type=tmpfs,target=/t,size=1.5m true
COPY --parents --exclude=*.md --chmod=u+rX,go= a/./**/b /${A//a/b}
ADD --checksum=$B --unpack=false https://example.com/a /
ONBUILD RUN cat <<END
END
