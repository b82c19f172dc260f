import { Controller, Param, ParseUUIDPipe, Post, UseGuards } from '@nestjs/common';
import { ApiBearerAuth, ApiOperation, ApiResponse } from '@nestjs/swagger';
import { IdempotencyService, Idempotent } from 'nestjs-idempotency-keys';
import { ApiKeyGuard, MerchantId } from '../merchants/api-key.guard.js';
import { PROCESSOR_CALL } from '../processor/processor.module.js';
import { StrictBody } from '../strict-body.js';
import { CreateRefund } from './create-refund.dto.js';
import { Refund } from './refund.entity.js';
import { RefundsService } from './refunds.service.js';

@Controller('payments/:id/refunds')
@UseGuards(ApiKeyGuard)
@ApiBearerAuth()
export class RefundsController {
  constructor(
    private readonly refunds: RefundsService,
    private readonly idempotency: IdempotencyService,
  ) {}

  @Post()
  @Idempotent()
  @ApiOperation({ summary: 'Refund all or part of a payment' })
  @ApiResponse({ status: 201, type: Refund, description: 'The amount was refunded' })
  create(
    @MerchantId() merchantId: string,
    @Param('id', ParseUUIDPipe) id: string,
    @StrictBody() { amount }: CreateRefund,
  ): Promise<Refund> {
    return this.refunds.create(
      { id, merchantId },
      amount,
      this.idempotency.deriveKey(PROCESSOR_CALL),
    );
  }
}
