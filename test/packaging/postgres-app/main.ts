import { Module } from '@nestjs/common';
import { APP_INTERCEPTOR, NestFactory } from '@nestjs/core';
import { Transport } from '@nestjs/microservices';
import { ExpressAdapter } from '@nestjs/platform-express';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { DocumentBuilder, SwaggerModule } from '@nestjs/swagger';
import { TypeOrmModule } from '@nestjs/typeorm';
import { CreateIdempotencyKeys1798675200000, IdempotencyModule } from 'nestjs-idempotency-keys';
import { Charge } from './charge.entity.js';
import { ChargesController } from './charges.controller.js';
import { CreateCharges1700000000000 } from './create-charges.migration.js';
import { OrdersController } from './orders.controller.js';
import { EnvelopeInterceptor } from './envelope.interceptor.js';

const { DATABASE_URL, PLATFORM, PORT, TCP_PORT } = process.env;

@Module({
  imports: [
    TypeOrmModule.forRoot({
      type: 'postgres',
      url: DATABASE_URL,
      entities: [Charge],
      migrations: [CreateCharges1700000000000, CreateIdempotencyKeys1798675200000],
      migrationsRun: true,
    }),
    TypeOrmModule.forFeature([Charge]),
    IdempotencyModule.forRoot({ clientId: 'shop' }),
  ],
  controllers: [ChargesController, OrdersController],
  providers: [{ provide: APP_INTERCEPTOR, useClass: EnvelopeInterceptor }],
})
class AppModule {}

async function bootstrap() {
  const adapter = PLATFORM === 'fastify' ? new FastifyAdapter() : new ExpressAdapter();
  const app = await NestFactory.create(AppModule, adapter);
  app.enableShutdownHooks();
  const document = SwaggerModule.createDocument(app, new DocumentBuilder().build());
  app.getHttpAdapter().get('/openapi', (_, reply) => app.getHttpAdapter().reply(reply, document));
  app.connectMicroservice(
    { transport: Transport.TCP, options: { host: '127.0.0.1', port: Number(TCP_PORT) } },
    { inheritAppConfig: true },
  );
  await app.startAllMicroservices();
  await app.listen(Number(PORT), '127.0.0.1');
}

void bootstrap();
