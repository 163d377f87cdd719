FROM base AS low
COPY churn.py /
RUN python3 /churn.py change 0 600 && python3 /churn.py describe /w links >/low
RUN mkdir -p /src/tree/bin /src/tree/sub && cd /src && echo a >a.txt && echo b >b.txt && echo c >c.log \
    && echo tool >tree/bin/tool && echo s >tree/sub/s && chmod 4711 a.txt && chmod 750 tree \
    && ln -s b.txt link && ln -s /made/later /dangling && echo app:x:70:80::/: >>/etc/passwd

# In this stage, all of that is beneath the overlay.
FROM low
COPY --from=low /w /copy
COPY --from=low --chown=app /src/*.txt /src/link /out/new/
COPY --from=low --chown=5:6 --chmod=600 /src/c.log /out/renamed
COPY --from=low /src/c.log /out/new
COPY --from=low /src/tree /out/tree
COPY --from=low /src/tree /
COPY --from=low /src/c.log /dangling/
RUN mv /usr/share/perl5 /perl5 && rm -r /usr/share/doc && mkdir /usr/share/doc && touch /usr/share/doc/only \
    && python3 -c "import socket; socket.socket(socket.AF_UNIX).bind('/out/socket')"
