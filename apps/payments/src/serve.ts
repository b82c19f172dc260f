import type { DynamicModule, INestApplication } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { DocumentBuilder, SwaggerModule } from '@nestjs/swagger';
import type { Config } from './config.js';
import { withMigratedDatabase } from './database/data-source.js';

/** Migrates the database, then listens. */
export async function serve(root: DynamicModule, config: Config): Promise<INestApplication> {
  await withMigratedDatabase(config.databaseUrl);
  const app = await NestFactory.create(root, {
    rawBody: true, // a webhook's signature covers the bytes as sent
    logger: ['fatal', 'error', 'warn'],
    abortOnError: false,
    // Also closes the connection: a busy keep-alive client would hold up the shutdown for ever.
    return503OnClosing: true,
  });
  const api = new DocumentBuilder()
    .setTitle('Payments')
    .setDescription('A sample API whose requests are safe to retry. No real card is charged.')
    .addBearerAuth({ type: 'http', bearerFormat: 'API key' })
    .build();
  SwaggerModule.setup('docs', app, () => SwaggerModule.createDocument(app, api));
  await app.listen(config.port, config.host).catch(async (cause: Error) => {
    await app.close();
    throw new Error(`Cannot listen: ${cause.message}. Set PORT to another port.`, { cause });
  });
  return app;
}

/** Calls `stop` once: under npm, one Ctrl-C arrives twice. */
export function onStopSignal(stop: () => Promise<void>): void {
  let stopping: Promise<void> | undefined;
  for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => void (stopping ??= stop()));
}
