# docker build -t recloom .
# docker run -p 127.0.0.1:8000:8000 -v "$PWD/bundle:/bundle:ro" recloom
FROM python:3.11-slim
COPY src /source/src
COPY slim /source/slim
RUN pip install --no-cache-dir /source/slim && rm -r /source
USER nobody
EXPOSE 8000
ENTRYPOINT ["recloom", "serve", "--host", "0.0.0.0"]
CMD ["/bundle"]
