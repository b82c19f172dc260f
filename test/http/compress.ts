import fastifyCompress from '@fastify/compress';
import compression from 'compression';

export async function compress(app) {
  if (app.getHttpAdapter().getType() === 'express') app.use(compression());
  else await app.register(fastifyCompress);
}
