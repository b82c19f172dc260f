import { Body, Controller, Post, UseGuards } from '@nestjs/common';
import { Idempotent } from 'nestjs-idempotency-keys';
import { DataSource } from 'typeorm';
import { serveDemo } from '../../apps/demo/src/serve-demo.js';
import { ApiKeyGuard } from '../../apps/payments/src/merchants/api-key.guard.js';

/**
 * The sample's own routes all have steps, or check a status that would hide a second run. This one
 * is a bare insert, which nothing but the library keeps from being repeated.
 */
@Controller('tips')
@UseGuards(ApiKeyGuard)
class TipsController {
  constructor(private readonly dataSource: DataSource) {}

  @Post()
  @Idempotent()
  async create(@Body() { reference, amount }: { reference: string; amount: number }) {
    const [tip] = await this.dataSource.query(
      'INSERT INTO tips (reference, amount) VALUES ($1, $2) RETURNING id, amount',
      [reference, amount],
    );
    return tip;
  }
}

await serveDemo([TipsController]);
